"""Squared per-sample gradients for the parameters that no rule covers."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.func import vjp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedunlearn.numerics.models.functional import call_with_parameters
from fedunlearn.numerics.models.weights import Weights


def sum_squares_with_vmap(
    model: nn.Module, names: Sequence[str], x: Tensor, columns: Sequence[Tensor]
) -> Weights:
    """Return the squared gradients of `column · logits`, summed over samples and columns.

    Each column has the shape (samples, outputs). The result has a tensor for each parameter in
    `names`, with that parameter's shape.
    """
    parameters = {name: tensor.detach() for name, tensor in model.named_parameters()}

    def compute_sample_squares(row: Tensor, sample_columns: Tensor) -> Weights:
        def compute_logits(differentiated: Weights) -> Tensor:
            return call_with_parameters(model, parameters | differentiated, (row[None],)).reshape(
                -1
            )

        backward = vjp(compute_logits, {name: parameters[name] for name in names})[1]
        squares: Weights = {}
        for column in sample_columns.unbind():
            for name, gradient in backward(column)[0].items():
                squares[name] = squares.get(name, 0) + gradient.square()
        return squares

    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # it has no derivative
    try:
        with sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            squares = vmap(compute_sample_squares)(x.contiguous(), torch.stack(list(columns), 1))
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
    return {name: values.sum(0) for name, values in squares.items()}


def sum_squares_in_loop(
    model: nn.Module, names: Sequence[str], x: Tensor, columns: Sequence[Tensor]
) -> Weights:
    """Compute `sum_squares_with_vmap` in a loop, for recurrence and data-dependent branches."""
    tensors = [model.get_parameter(name) for name in names]
    squares = {name: torch.zeros_like(model.get_parameter(name)) for name in names}
    for index in range(len(x)):
        logits = model(x[index : index + 1]).reshape(-1)
        for column in columns:
            gradients = torch.autograd.grad(
                logits @ column[index], tensors, retain_graph=True, materialize_grads=True
            )
            for name, gradient in zip(names, gradients, strict=True):
                squares[name] += gradient.to_dense().square()
    return squares
