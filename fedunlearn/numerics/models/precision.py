"""Float32 master weights for a model that was built in bfloat16 or float16."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

HALF_DTYPES = (torch.bfloat16, torch.float16)


def is_half_precision(value: object) -> bool:
    """Return whether `value` is a bfloat16 or float16 tensor."""
    return isinstance(value, Tensor) and value.dtype in HALF_DTYPES


def upcast_model(model: nn.Module) -> nn.Module:
    """Convert the half-precision tensors of `model` to float32 in place, and return it.

    Its layers still accept half-precision inputs, which a user's forward pass or training step
    may produce.
    """
    for tensor in filter(is_half_precision, chain(model.parameters(), model.buffers())):
        tensor.data, tensor.grad = tensor.data.float(), None
    for module in model.modules():
        if module is model or list(module.parameters(recurse=False)):
            module.register_forward_pre_hook(_upcast_inputs, with_kwargs=True)
    return model


def upcast_value(value: Any) -> Any:
    """Return a half-precision tensor as float32, and any other value unchanged."""
    return value.float() if is_half_precision(value) else value


def _upcast_inputs(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return tuple(map(upcast_value, args)), {key: upcast_value(v) for key, v in kwargs.items()}
