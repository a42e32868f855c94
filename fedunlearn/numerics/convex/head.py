"""A model's trainable linear layer: its parameters as one matrix, and the features it takes."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedunlearn.numerics.models import encoding
from fedunlearn.numerics.models.backbone import find_linear_head
from fedunlearn.numerics.models.batching import use_eval_mode
from fedunlearn.numerics.models.weights import Weights, get_trainable_parameters
from fedunlearn.numerics.tasks.classification import expand_binary_logit


@dataclass(frozen=True)
class LinearHead:
    """The layer of `model` that has all its trainable parameters, with their names."""

    model: nn.Module
    layer: nn.Linear
    weight_name: str
    bias_name: str | None

    @classmethod
    def from_model(cls, model: nn.Module) -> Self:
        """Return the head of a model for which `has_linear_head` holds."""
        layer = find_linear_head(model)
        assert layer is not None
        names = {id(tensor): name for name, tensor in get_trainable_parameters(model).items()}
        return cls(model, layer, names[id(layer.weight)], names.get(id(layer.bias)))

    def read_parameters(self, weights: Weights) -> Tensor:
        """Return the head's entries of `weights`, as (outputs, features + 1) in float64."""
        matrix = weights[self.weight_name].double()
        if self.bias_name is None:
            return F.pad(matrix, (0, 1))
        return torch.cat([matrix, weights[self.bias_name].double()[:, None]], 1)

    def write_parameters(self, weights: Weights, parameters: Tensor) -> Weights:
        """Return `weights` with `parameters` as the head's entries, rounded to their dtypes."""
        parts = {self.weight_name: parameters[:, :-1], self.bias_name: parameters[:, -1]}
        return weights | {
            name: part.to(weights[name].dtype).contiguous() for name, part in parts.items() if name
        }

    def compute_features(self, inputs: Tensor) -> Tensor:
        """Run the model on `inputs`, and return what its head receives."""
        captured: list[Tensor] = []
        with self.layer.register_forward_pre_hook(lambda _, args: captured.append(args[0])):
            self.model(inputs)
        return captured[-1]

    def get_output_scaling(self) -> tuple[Tensor, Tensor]:
        """Return the scale and the shift that take the head's outputs to the targets' units."""
        ones = self.layer.weight.new_ones(self.layer.out_features)
        scale = getattr(self.model, encoding.TARGET_SCALE, ones)
        return scale.double(), getattr(self.model, encoding.TARGET_MEAN, 0 * ones).double()


@torch.no_grad()
def has_linear_head(model: nn.Module, example: Tensor) -> bool:
    """Return whether one whole linear layer trains, and its outputs are the model's outputs."""
    layer = find_linear_head(model)
    if layer is None or not all(parameter.requires_grad for parameter in layer.parameters()):
        return False
    if not isinstance(layer.weight, nn.Parameter):  # it is pruned or reparametrized
        return False
    head, calls = LinearHead.from_model(model), list[Tensor]()

    def replace_outputs(layer: nn.Module, args: object, outputs: Tensor) -> Tensor:
        calls.append(torch.linspace(-3, 4, outputs.numel()).to(outputs).view_as(outputs))
        return calls[-1].clone()

    with layer.register_forward_hook(replace_outputs, prepend=True), use_eval_mode(model):
        outputs = model(example).double().reshape(len(example), -1)
    if len(calls) != 1 or calls[0].shape != (len(example), layer.out_features):
        return False
    scale, shift = head.get_output_scaling()
    expected = calls[0] * scale + shift
    expected = expected if expected.shape == outputs.shape else expand_binary_logit(expected)
    return expected.shape == outputs.shape and torch.allclose(outputs, expected, atol=1e-5)
