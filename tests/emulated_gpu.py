"""An emulated CUDA device: CPU tensors that report `cuda:0` and follow CUDA's placement rules.

It tests tensor placement only, and not a real GPU's kernels, numerics or speed.
"""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.func import debug_unwrap
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from fedunlearn.numerics.training import cuda_graphs

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
ACROSS_DEVICES = ("copy_", "_has_compatible_shallow_copy_type", "view_as", "reshape_as")


def is_on_gpu(tensor):
    """The mark is on the storage, so that views share it."""
    tensor = debug_unwrap(tensor)
    storage = (tensor._values() if tensor.is_sparse else tensor).untyped_storage()
    return getattr(storage, "on_gpu", False)


def flag_as_gpu(result):
    for tensor in list_tensors(result):
        tensor = debug_unwrap(tensor)
        (tensor._values() if tensor.is_sparse else tensor).untyped_storage().on_gpu = True
    return result


def list_tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def is_gpu_device(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


def reject_backward(_):
    raise RuntimeError("cudnn RNN backward can only be called in training mode")


class EmulatedGpu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            return self._get_attribute(func, args[0])
        if name in ("to", "cpu", "cuda"):
            return self._move_tensor(name, args[0], args[1:], kwargs)
        if name in ("__set__", "_parse_to", "device", "backward", *ACROSS_DEVICES):
            return func(*args, **kwargs)
        tensors = list_tensors((args, kwargs))
        uses_gpu = any(map(is_on_gpu, tensors))
        if uses_gpu:
            self._check_placement(name, args, kwargs, tensors)
        if kwargs.get("device") is not None:
            uses_gpu, kwargs = is_gpu_device(kwargs["device"]), kwargs | {"device": CPU}
        result = func(*args, **kwargs)
        if uses_gpu and name in RECURRENT and torch.backends.cudnn.enabled:
            training = next(value for value in args[4:] if isinstance(value, bool))
            if not training and result[0].requires_grad:
                result[0].register_hook(reject_backward)
        return flag_as_gpu(result) if uses_gpu else result

    def _check_placement(self, name, args, kwargs, tensors):
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"{name}: a CPU generator cannot fill a tensor on cuda:0")
        if name in ("__getitem__", "__setitem__") and is_on_gpu(args[0]):
            # Indices may be on the CPU, and so may a value assigned to a plain slice.
            tensors = list_tensors(args[2:]) if list_tensors(args[1]) else []
        if any(tensor.ndim and not is_on_gpu(tensor) for tensor in tensors):
            raise RuntimeError(f"{name}: found at least two devices, cuda:0 and cpu")

    def _get_attribute(self, getter, tensor):
        name, value = getattr(getter.__self__, "__name__", ""), getter(tensor)
        if name not in ("device", "is_cuda", "grad") or not is_on_gpu(tensor):
            return value
        return {"device": GPU, "is_cuda": True, "grad": flag_as_gpu(value)}[name]

    def _move_tensor(self, name, tensor, args, kwargs):
        leaves = tree_leaves((args, kwargs))
        targets = [is_on_gpu(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
        targets += [is_gpu_device(leaf) for leaf in leaves if isinstance(leaf, str | torch.device)]
        uses_gpu = [*targets, is_on_gpu(tensor)][0] if name == "to" else name == "cuda"
        args, kwargs = tree_map(lambda leaf: CPU if is_gpu_device(leaf) else leaf, (args, kwargs))
        moved = tensor.to(*args, **kwargs) if name == "to" else tensor
        moved = moved.clone() if uses_gpu != is_on_gpu(tensor) else moved
        return flag_as_gpu(moved) if uses_gpu else moved


@contextmanager
def emulate_gpu(monkeypatch):
    """Emulate one GPU without native bfloat16 inside the block."""
    stream = SimpleNamespace(wait_stream=lambda _: None)
    stubs = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "device": lambda _: nullcontext(),
        "is_bf16_supported": lambda including_emulation=True: including_emulation,
        "manual_seed": lambda _: None,
        "get_rng_state": lambda _: torch.zeros(1),
        "current_device": lambda: 0,
        "get_device_properties": lambda _: SimpleNamespace(total_memory=2**33),
        "memory_allocated": lambda _: 0,
        "Stream": lambda _: stream,
        "current_stream": lambda: stream,
        "set_stream": lambda _: None,
        "graph_pool_handle": lambda: None,
        "get_sync_debug_mode": lambda: 0,
        "set_sync_debug_mode": lambda _: None,
        "set_rng_state": lambda *_: None,
    }
    with monkeypatch.context() as patch, EmulatedGpu():
        for name, stub in stubs.items():
            patch.setattr(torch.cuda, name, stub)
        patch.setattr(cuda_graphs, "capture_graph", lambda function, _: function)
        patch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)  # no streams
        patch.setattr(torch.backends.cudnn, "is_acceptable", lambda _: False)  # no packed weights
        patch.setattr(torch.backends.cudnn, "deterministic", torch.backends.cudnn.deterministic)
        yield
