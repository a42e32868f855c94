"""`nn.MultiheadAttention` with its projections as explicit linear calls, which have a rule."""

from collections.abc import Callable, Sequence
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_SIGNATURE = signature(F.multi_head_attention_forward)


def run_attention(linear: Callable[[Sequence[Any]], Tensor], *args: Any, **kwargs: Any) -> Any:
    """Run `F.multi_head_attention_forward`, projecting with `linear((input, weight, bias))`."""
    arguments = _SIGNATURE.bind(*args, **kwargs).arguments
    if arguments.get("use_separate_proj_weight"):
        return F.multi_head_attention_forward(**arguments)
    projected: dict[int, Tensor] = {}
    for index, name in enumerate(("query", "key", "value")):
        if id(source := arguments[name]) not in projected:
            projected[id(source)] = linear(
                (source, arguments["in_proj_weight"], arguments["in_proj_bias"])
            )
        arguments[name] = projected[id(source)].chunk(3, -1)[index]
    output_parameters = arguments["out_proj_weight"], arguments["out_proj_bias"]
    identity = torch.eye(arguments["query"].shape[-1]).to(arguments["query"])
    arguments |= {f"{name}_proj_weight": identity for name in ("q", "k", "v", "out")}
    arguments |= {"use_separate_proj_weight": True, "in_proj_bias": None, "out_proj_bias": None}
    attended, attention_weights = F.multi_head_attention_forward(**arguments)
    return linear((attended, *output_parameters)), attention_weights
