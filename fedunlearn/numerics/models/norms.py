"""Finding and controlling the norm layers that have running statistics."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

STATISTICS = ("running_mean", "running_var")
UNFROZEN_ATTRIBUTE = "has_unfrozen_statistics"


def find_tracking_norms(model: nn.Module) -> dict[str, _NormBase]:
    """Return the norm layers that track running statistics, by name."""
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, _NormBase) and module.track_running_stats
    }


def find_frozen_norms(model: nn.Module) -> dict[str, _NormBase]:
    """Return the tracking norm layers whose parameters are all frozen, by name.

    A layer without parameters follows its nearest ancestor that has some. The train/eval mode is
    ignored, because a model is often in eval mode only because it was last evaluated.
    """

    def is_frozen(name: str) -> bool:
        while not (parameters := list(model.get_submodule(name).parameters())) and name:
            name = name.rpartition(".")[0]
        return bool(parameters) and not any(tensor.requires_grad for tensor in parameters)

    return {
        name: norm
        for name, norm in find_tracking_norms(model).items()
        if is_frozen(name) and not getattr(norm, UNFROZEN_ATTRIBUTE, False)
    }


def find_updating_norms(model: nn.Module) -> list[_NormBase]:
    """Return the norm layers whose running statistics are updated in training."""
    frozen = find_frozen_norms(model)
    return [norm for name, norm in find_tracking_norms(model).items() if name not in frozen]


def find_changed_norms(
    model: nn.Module, initial: dict[str, Tensor], trained: dict[str, Tensor]
) -> list[str]:
    """Return the frozen norm layers whose statistics differ in `initial` and `trained`.

    Those statistics depend on the clients' data.
    """
    return [
        name
        for name in find_frozen_norms(model)
        if not all(
            is_close(initial[f"{name}.{key}"], trained[f"{name}.{key}"]) for key in STATISTICS
        )
    ]


def is_close(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors are equal up to the rounding of averaging them in float32."""
    return torch.allclose(first, second, rtol=1e-4, atol=1e-7)


def restore_frozen_tensors(
    model: nn.Module, weights: dict[str, Tensor], initial: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Undo the rounding of frozen tensors, which Flower's FedAvg averages like all others."""
    changed_norms = find_changed_norms(model, initial, weights)
    frozen_names = [
        name
        for name, parameter in model.named_parameters()
        if not parameter.requires_grad and is_close(initial[name], weights[name])
    ]
    for name, norm in find_frozen_norms(model).items():
        if name not in changed_norms:
            frozen_names += [key for key, _ in norm.named_buffers(name)]
    return weights | {name: initial[name] for name in frozen_names}


def unfreeze_norm_layers(model: nn.Module, names: Iterable[str]) -> None:
    """Let training update the statistics of the layers `names`, despite frozen parameters."""
    for name in names:
        vars(model.get_submodule(name))[UNFROZEN_ATTRIBUTE] = True


def pin_frozen_norms(model: nn.Module) -> None:
    """Keep frozen norm layers in eval mode, even if a user's step calls `model.train()`."""
    for norm in find_frozen_norms(model).values():
        norm.register_forward_pre_hook(_set_eval_mode)


def _set_eval_mode(norm: nn.Module, _: Any) -> None:
    norm.training = False
