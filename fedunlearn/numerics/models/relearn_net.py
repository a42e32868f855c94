"""`RelearnNet`, which trains only the masked entries of a model's parameters."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from fedunlearn.core.errors import InputError, build_unknown_name_error
from fedunlearn.numerics.models.functional import call_with_parameters
from fedunlearn.numerics.models.norms import find_frozen_norms


class _RouteGradient(torch.autograd.Function):
    """Returns `parameter`, and routes the gradient of its masked entries to `values`."""

    @staticmethod
    def forward(context: Any, values: Tensor, parameter: Tensor, positions: Tensor) -> Tensor:
        context.positions = positions
        return parameter.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return gradient.take(context.positions), None, None


class RelearnNet(nn.Module):
    """Wrap `model` so that only the entries where `mask` is true can be trained.

    `mask` maps parameter names to boolean tensors of the same shape; a parameter that it leaves
    out is fully frozen. `parameters()` yields just the masked values, so no optimizer can move a
    frozen entry, whatever its momentum or weight decay. The values are written into `model` at
    each call, at each change of mode, and by `merged()`. The frozen norm layers of `model` run in
    eval mode.
    """

    def __init__(self, model: nn.Module, mask: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.model = model
        self.values = nn.ParameterList()
        self.names: list[str] = []
        self.frozen_norms = list(find_frozen_norms(model).values())
        parameters = dict(model.named_parameters())
        for name, parameter_mask in mask.items():
            if name not in parameters:
                raise build_unknown_name_error("parameter in the mask", name, parameters)
            parameter = parameters[name].detach()
            if parameter_mask.shape != parameter.shape or parameter_mask.dtype != torch.bool:
                raise InputError(
                    f"The mask of {name} must be boolean with the shape {tuple(parameter.shape)},"
                    f" not {parameter_mask.dtype} with {tuple(parameter_mask.shape)}.",
                    code="invalid-parameter-mask",
                )
            positions = parameter_mask.flatten().nonzero().flatten().to(parameter.device)
            self.register_buffer(f"positions_{len(self.names)}", positions, persistent=False)
            self.values.append(parameter.take(positions))
            self.names.append(name)

    def _iterate_masked_parameters(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Yield each masked parameter's name, trainable values and flat indices."""
        for index, name in enumerate(self.names):
            yield name, self.values[index], self.get_buffer(f"positions_{index}")

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """Yield only the masked values, and none of the wrapped model's parameters."""
        return self.values.named_parameters(f"{prefix}.values" if prefix else "values")

    def merged(self) -> nn.Module:
        """Write the current values into the wrapped model, and return it."""
        for name, values, positions in self._iterate_masked_parameters():
            # `.data` keeps the version counter, so two calls can share one backward pass.
            self.model.get_parameter(name).data.put_(positions, values.detach())
        return self.model

    def scatter_values(self, values: Iterable[Tensor]) -> dict[str, Tensor]:
        """Return new parameters of the wrapped model, with `values` as their masked entries."""
        tensors = {name: parameter.detach() for name, parameter in self.model.named_parameters()}
        for (name, _, positions), entries in zip(
            self._iterate_masked_parameters(), values, strict=True
        ):
            flat_parameter = tensors[name].flatten().scatter(0, positions, entries)
            tensors[name] = flat_parameter.view(tensors[name].shape)
        return tensors

    def train(self, mode: bool = True) -> Self:
        """Set the training mode, after writing the current values into the wrapped model."""
        self.merged()
        return super().train(mode)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the wrapped model, with gradients for the masked entries only."""
        for norm in self.frozen_norms:
            norm.eval()
        tensors = {name: parameter.detach() for name, parameter in self.merged().named_parameters()}
        for name, values, positions in self._iterate_masked_parameters():
            tensors[name] = _RouteGradient.apply(values, tensors[name], positions)
        return call_with_parameters(self.model, tensors, args, kwargs)
