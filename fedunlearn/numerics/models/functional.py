"""Call a model with other values for its parameters."""

from typing import Any

from torch import Tensor, nn
from torch.func import functional_call


def call_with_parameters(
    model: nn.Module,
    parameters: dict[str, Tensor],
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None = None,
) -> Any:
    """Return `functional_call(model, parameters, args, kwargs)`, and leave `model` unchanged.

    PyTorch swaps the parameters of a module that has two names twice, and then fails to restore
    them. PEFT's prompt learning has such a module. So each module is addressed by one name here.
    `parameters` may name buffers too.
    """
    values = {
        id(tensor): parameters[name]
        for name, tensor in (*model.named_parameters(), *model.named_buffers())
        if name in parameters
    }
    untied = {
        name: values[id(tensor)]
        for prefix, module in model.named_modules()
        for list_tensors in (module.named_parameters, module.named_buffers)
        for name, tensor in list_tensors(prefix, recurse=False, remove_duplicate=False)
        if id(tensor) in values
    }
    return functional_call(model, untied, args, kwargs, tie_weights=False)
