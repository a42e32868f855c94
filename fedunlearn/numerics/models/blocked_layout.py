"""Training of convolution and max pooling stages in oneDNN's blocked memory layout, on a CPU.

PyTorch's max pooling of dense tensors takes as long as a small convolution, and keeps int64
indices. oneDNN's is faster, but only if the activations stay in its layout between the layers. So
a convolution returns a `BlockedTensor`, which becomes dense at the first function without a
blocked kernel. The model's code does not change, and its results differ only by rounding.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.utils import _pair

from fedunlearn.numerics.generators import use_global_seed
from fedunlearn.numerics.models.batching import use_eval_mode
from fedunlearn.numerics.models.functional import call_with_parameters
from fedunlearn.numerics.models.weights import get_trainable_parameters

MIN_ACTIVATION_COUNT = 2**16  # of a batch; with fewer, the conversions cost more than they save
CPU_CAPABILITIES = ("AVX2", "AVX512")  # for which oneDNN has blocked backward kernels


class BlockedTensor(Tensor):
    """An activation in the blocked layout, which any PyTorch function accepts.

    Attributes:
        sources: The convolutions whose outputs have reached this tensor without becoming dense.
        replacement: The tensor that has its values from now on, after a conversion to the dense
            layout or an in-place function.
    """

    sources: tuple[_BlockedConvolution, ...]
    replacement: Tensor | None = None

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if function in METADATA_FUNCTIONS and args[0].replacement is None:
                return function(*args, **kwargs)
            if (kernel := KERNELS.get(function)) and args:
                x = _get_current_tensor(args[0])
                if type(x) is cls and (output := kernel(x, *args[1:], **kwargs)) is not None:
                    return _mark_blocked(output, x.sources) if output.is_mkldnn else output
            kwargs = {name: _convert_to_dense(value) for name, value in kwargs.items()}
            return function(*map(_convert_to_dense, args), **kwargs)


def _mark_blocked(tensor: Any, sources: tuple[_BlockedConvolution, ...]) -> Tensor:
    tensor.__class__ = BlockedTensor  # `as_subclass` needs a view, which this layout lacks
    tensor.sources = sources
    return tensor


def _get_current_tensor(tensor: Tensor) -> Tensor:
    while type(tensor) is BlockedTensor and tensor.replacement is not None:
        tensor = tensor.replacement
    return tensor


def _convert_to_dense(argument: Any) -> Any:
    """Return `argument` with dense tensors: the same on each call, so in-place changes are kept."""
    if type(argument) in (list, tuple):
        return type(argument)(map(_convert_to_dense, argument))
    if type(tensor := _get_current_tensor(argument)) is not BlockedTensor:
        return tensor
    with torch.enable_grad():  # a later use may need the gradient, even if this one does not
        tensor.replacement = tensor.to_dense()
    return tensor.replacement


def _apply_relu(x: BlockedTensor, inplace: bool = False) -> Tensor:
    output = torch.relu(x)
    if inplace:  # `x` itself must not change, because the backward pass of pooling reads it
        x.replacement = output
    return output


def _apply_max_pool(
    x: BlockedTensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | None:
    sizes = [_pair(size) for size in (kernel_size, stride or kernel_size, padding, dilation)]
    if ceil_mode or return_indices or sizes[-1] != (1, 1):
        return None
    for source in x.sources:
        source.is_pooled = True
    output = torch.mkldnn_max_pool2d(x, *sizes)
    return output.to_dense() if x.sources[-1].is_last else output  # a dense ReLU is faster


def _apply_batch_norm(x: BlockedTensor, *args: Any, **kwargs: Any) -> Tensor | None:
    # oneDNN has no backward pass for running statistics, or without a weight and a bias.
    is_affine = kwargs["weight"] is not None and kwargs["bias"] is not None
    return F.batch_norm(x, *args, **kwargs) if kwargs["training"] and is_affine else None


# Each takes its function's arguments, and returns None if it does not support them.
KERNELS: dict[Any, Callable[..., Tensor | None]] = {
    **dict.fromkeys([F.relu, torch.relu, Tensor.relu], _apply_relu),
    **dict.fromkeys([torch.relu_, Tensor.relu_], partial(_apply_relu, inplace=True)),
    **dict.fromkeys([F.max_pool2d, torch.max_pool2d], _apply_max_pool),
    F.batch_norm: _apply_batch_norm,
}
METADATA_FUNCTIONS = {Tensor.dim, Tensor.size} | {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")
}


@dataclass
class _BlockedConvolution:
    """The replacement of a convolution's `forward`."""

    layer: nn.Conv2d
    min_activation_count: int
    is_last: bool  # among the blocked layers of its model
    is_pooled: bool = False  # set once its output has reached max pooling in the blocked layout

    def __call__(self, input: Tensor) -> Tensor:
        layer, x = self.layer, _get_current_tensor(input)
        if type(x) is BlockedTensor:
            sources = (*x.sources, self)
        elif self._should_convert(x):
            x, sources = x.to_mkldnn(), (self,)
        else:
            return nn.Conv2d.forward(layer, x)
        with torch._C.DisableTorchFunctionSubclass():
            return _mark_blocked(nn.Conv2d.forward(layer, x), sources)

    def _should_convert(self, x: Tensor) -> bool:
        activation_count = x.numel() // self.layer.in_channels * self.layer.out_channels
        return (
            type(x) is Tensor
            and (x.ndim, x.dtype) == (4, torch.float32)
            and activation_count >= self.min_activation_count
            and torch.is_grad_enabled()
        )


@contextmanager
def use_blocked_layout(
    layers: Sequence[nn.Conv2d], min_activation_count: int = MIN_ACTIVATION_COUNT
) -> Iterator[list[_BlockedConvolution]]:
    """Run `layers` in the blocked layout inside the block. That has no second derivatives."""
    convolutions = [
        _BlockedConvolution(layer, min_activation_count, layer is layers[-1]) for layer in layers
    ]
    for convolution in convolutions:
        vars(convolution.layer)["forward"] = convolution
    try:
        yield convolutions
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def find_blocked_layers(model: nn.Module, example: Tensor) -> list[nn.Conv2d]:
    """Return the convolutions that lead to max pooling, if `model` trains with them blocked.

    It probes one training step on the batch `example`, whose values do not affect the result.
    The model and the global generator stay unchanged.
    """
    layers = [
        layer for layer in model.modules() if isinstance(layer, nn.Conv2d) and _is_supported(layer)
    ]
    if not (layers and example.is_cpu and _has_blocked_kernels()):
        return []
    buffers = {name: tensor.clone() for name, tensor in model.named_buffers()}
    parameters = {  # aliases without the gradient hooks of the originals
        name: tensor.detach().requires_grad_()
        for name, tensor in get_trainable_parameters(model).items()
    }
    with (
        use_global_seed(0, example.device),
        use_eval_mode(model),  # restores the modes
        use_blocked_layout(layers, min_activation_count=0) as convolutions,
        torch.enable_grad(),
    ):
        try:
            outputs = call_with_parameters(model.train(), parameters | buffers, (example,))
            if pooled_layers := [item.layer for item in convolutions if item.is_pooled]:
                torch.autograd.grad(outputs.sum(), [*parameters.values()], allow_unused=True)
        except Exception:  # for example, a custom autograd function needs a dense tensor
            return []
    return pooled_layers


def _is_supported(layer: nn.Conv2d) -> bool:
    return (
        getattr(layer.forward, "__func__", None) is nn.Conv2d.forward
        and "forward" not in vars(layer)
        and type(layer)._conv_forward is nn.Conv2d._conv_forward
        and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
    )


def _has_blocked_kernels() -> bool:
    is_enabled = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(is_enabled) and torch.backends.cpu.get_cpu_capability() in CPU_CAPABILITIES
