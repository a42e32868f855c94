"""CUDA graphs, which replace the kernel launches of a function by one launch."""

import pickle
import random
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

MAX_GRAPH_COUNT = 32  # of one function


@dataclass
class _Graph:
    inputs: list[Tensor]
    replay: Callable[[], Tensor] | None = None


class GraphedFunction:
    """Runs `function` on the current stream, from a graph once its input shapes have recurred.

    `function` must launch the same kernels for all inputs of one shape: see `is_static_function`.
    Its graphs share their memory, so a result is valid only until the next call.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function, self.pool = function, torch.cuda.graph_pool_handle()
        self._graphs: dict[Hashable, _Graph] = {}

    def __call__(self, *inputs: Tensor) -> Tensor:
        key = tuple((tensor.shape, tensor.stride(), tensor.dtype) for tensor in inputs)
        if (graph := self._graphs.get(key)) is None:
            # This call also initializes the libraries, which a capture cannot do.
            graph = _Graph([tensor.clone() for tensor in inputs])
            if len(self._graphs) < MAX_GRAPH_COUNT:
                self._graphs[key] = graph
            return self.function(*graph.inputs)
        for static_input, tensor in zip(graph.inputs, inputs, strict=True):
            static_input.copy_(tensor)
        if graph.replay is None:
            graph.replay = capture_graph(partial(self.function, *graph.inputs), self.pool)
        return graph.replay()


def capture_graph(function: Callable[[], Tensor], pool: Any) -> Callable[[], Tensor]:
    """Record the kernels of `function` without running them. Return a function that runs them."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool, torch.cuda.current_stream(), "thread_local"):
        output = function()

    def replay_graph() -> Tensor:
        graph.replay()
        return output

    return replay_graph


def is_static_function(function: Callable[[], object], model: nn.Module) -> bool:
    """Return whether a graph can stand in for `function`, which calls `model` on a GPU.

    It cannot if `function` waits for the GPU, draws random numbers, or sets an attribute of a
    module, because a replay runs no Python code.
    """
    try:
        function()
        attributes, generator_states = _list_attributes(model), _get_generator_states()
        with _forbid_synchronization():
            function()
    except Exception:  # the ordinary training reports an error of the user's model
        return False
    is_unchanged = list(map(id, attributes)) == list(map(id, _list_attributes(model)))
    return is_unchanged and generator_states == _get_generator_states()


def _list_attributes(model: nn.Module) -> list[object]:
    """Return the attributes of all modules, and the items of those that are containers."""
    attributes = [value for module in model.modules() for value in vars(module).values()]
    for value in list(attributes):
        if isinstance(value, dict | list):
            attributes += value.values() if isinstance(value, dict) else value
    return attributes


def _get_generator_states() -> bytes:
    """Return the states of the global generators of Python, NumPy and PyTorch."""
    tensors = torch.get_rng_state(), torch.cuda.get_rng_state(torch.cuda.current_device())
    numpy_state = np.random.get_state()
    return pickle.dumps((random.getstate(), numpy_state, [tensor.tolist() for tensor in tensors]))


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
