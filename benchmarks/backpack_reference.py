"""BackPACK's Hessian diagonals, called as its documentation recommends."""

import copy

import torch
from backpack import backpack, extend
from backpack.extensions import DiagGGNExact, DiagGGNMC
from torch import nn


def extend_model(model):
    """Return a copy with BackPACK's hooks, converted if it is residual. This is not timed."""
    return extend(copy.deepcopy(model).eval(), use_converter=not isinstance(model, nn.Sequential))


def compute_backpack_diagonal(model, x, y, batch_size, monte_carlo=False):
    """Return the Gauss-Newton diagonal of an extended `model`, summed over the samples."""
    loss = extend(nn.CrossEntropyLoss(reduction="sum"))
    extension = DiagGGNMC() if monte_carlo else DiagGGNExact()
    total = {name: torch.zeros_like(tensor) for name, tensor in model.named_parameters()}
    for inputs, labels in zip(x.split(batch_size), y.split(batch_size), strict=True):
        model.zero_grad()
        with backpack(extension):
            loss(model(inputs), labels).backward()
        for name, tensor in model.named_parameters():
            total[name] += getattr(tensor, extension.savefield)
    return total
