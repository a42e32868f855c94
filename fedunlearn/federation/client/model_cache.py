"""What a client process keeps between queries: the built model, and precomputed inputs."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from fedunlearn.core.config.schema import ModelSpec
from fedunlearn.numerics.models import backbone
from fedunlearn.numerics.models.batching import (
    BatchTransform,
    Inputs,
    move_model_to_device,
    select_rows,
)
from fedunlearn.numerics.models.blocked_layout import find_blocked_layers
from fedunlearn.numerics.models.building import build_model
from fedunlearn.numerics.models.weights import (
    Weights,
    get_live_state,
    hash_weights,
    select_frozen_weights,
)
from fedunlearn.numerics.training.sequential import count_layer_multiply_adds

# Both limits apply to all the clients in a process together.
MAX_FEATURE_BYTES = 2**31
MAX_RECOMPUTABLE_BYTES = 2**27  # for tensors that are cheap to compute again
GPU_CACHE_FACTOR = 8  # on that limit, because a GPU would wait for the CPU to compute them


@dataclass
class CachedModel:
    """A model on its device, into which each query's weights are copied."""

    spec: ModelSpec
    device: torch.device
    model: nn.Module
    transform: BatchTransform
    example_inputs: Tensor
    frozen_hash: str | None = None  # of the frozen weights now in the model, if it is known
    blocked_layers: list[nn.Conv2d] | None = None  # None until the model has been probed

    @cached_property
    def frozen_weights(self) -> Weights:
        """Return the model's live tensors that training does not change."""
        return select_frozen_weights(self.model, get_live_state(self.model))

    @cached_property
    def split(self) -> backbone.ModelSplit | None:
        """Return the model's frozen backbone and its head, or None if it has no such split."""
        return backbone.split_frozen_backbone(self.model, self.transform(self.example_inputs))

    @cached_property
    def sample_multiply_adds(self) -> float:
        """Return the multiply-adds per sample, which are at least the number of parameters."""
        parameter_count = sum(tensor.numel() for tensor in self.model.parameters())
        return max(count_layer_multiply_adds(self.model, self.example_inputs), parameter_count)

    @torch.no_grad()
    def load_weights(self, weights: Weights) -> None:
        """Copy `weights` into the model. They may omit the frozen tensors."""
        for name, tensor in get_live_state(self.model).items():
            if name in weights or name not in self.frozen_weights:
                tensor.copy_(weights[name])
        if self.frozen_weights.keys() & weights.keys():
            self.frozen_hash = None

    @torch.no_grad()
    def load_frozen_weights(self, weights: Weights) -> None:
        """Copy `weights` into the frozen tensors, if their names and shapes match."""
        if _get_shapes(weights) == _get_shapes(self.frozen_weights):
            for name, tensor in self.frozen_weights.items():
                tensor.copy_(weights[name])
            self.frozen_hash = None

    def has_frozen_weights(self, expected_hash: str) -> bool:
        """Return whether the model's frozen weights have `expected_hash`."""
        self.frozen_hash = self.frozen_hash or hash_weights(self.frozen_weights)
        return self.frozen_hash == expected_hash


def _get_shapes(weights: Weights) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in weights.items()}


@dataclass
class ModelCache:
    """Caches one model and one command's features, and counts the samples that pass the model."""

    supplied_model: nn.Module | None = None
    samples_passed: int = 0
    frozen_weights: Weights | None = None  # set on the server, which has no file of them
    _cached_model: CachedModel | None = None
    _command_id: str = ""  # of the command that the features belong to
    _byte_count: int = 0
    _features: dict[Hashable, Tensor] = field(default_factory=dict)

    def get_model(self, spec: ModelSpec, device: torch.device, inputs: Inputs) -> CachedModel:
        """Return the model of `spec` on `device`, and build it if it is not the cached one."""
        cached = self._cached_model
        if cached is None or (cached.spec, cached.device) != (spec, device):
            if device.type == "cuda":
                torch.backends.cudnn.deterministic = True
            model = build_model(spec, self.supplied_model)
            example_inputs = select_rows(inputs, torch.tensor([0, len(inputs) - 1]))
            transform = move_model_to_device(model, inputs, device)
            model.register_forward_hook(self._count_samples)
            cached = CachedModel(spec, device, model, transform, example_inputs)
            self._cached_model = cached
        return cached

    def get_sample_multiply_adds(self) -> float:
        """Return the multiply-adds per sample of the cached model. The first call runs it."""
        assert self._cached_model is not None
        return self._cached_model.sample_multiply_adds

    def get_blocked_layers(self) -> list[nn.Conv2d]:
        """Return the layers of the cached model that train faster in the blocked layout."""
        if (cached := self._cached_model) is None:
            return []
        if cached.blocked_layers is None:
            samples_passed, example = self.samples_passed, cached.transform(cached.example_inputs)
            cached.blocked_layers = find_blocked_layers(cached.model, example)
            self.samples_passed = samples_passed  # each process probes, so it must not count
        return cached.blocked_layers

    def restore_frozen_weights(
        self, cached: CachedModel, expected_hash: str, path: Path, inputs: Inputs
    ) -> CachedModel | None:
        """Return a model whose frozen weights have `expected_hash`, or None.

        It tries the weights now in `cached`, then those in `path`, then those of a new model.
        """
        if cached.has_frozen_weights(expected_hash):
            return cached
        with suppress(OSError, SafetensorError):  # the server sends a lost copy again
            cached.load_frozen_weights(self.frozen_weights or load_file(path))
            if cached.has_frozen_weights(expected_hash):
                return cached
        self._cached_model = None
        rebuilt = self.get_model(cached.spec, cached.device, inputs)
        return rebuilt if rebuilt.has_frozen_weights(expected_hash) else None

    def get_features(self, command_id: str, key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        """Return the tensor under `key`. On a miss, `compute` it, and cache it if it fits."""
        self._evict_other_commands(command_id)
        if key in self._features:
            return self._features[key]
        features = compute()
        if self._byte_count + features.nbytes <= MAX_FEATURE_BYTES:
            self._features[key] = features
            self._byte_count += features.nbytes
        return features

    def can_cache_recomputable(self, command_id: str, key: Hashable, byte_count: int) -> bool:
        """Return whether `key` is cached, or `byte_count` fits in `MAX_RECOMPUTABLE_BYTES`."""
        self._evict_other_commands(command_id)
        is_on_gpu = self._cached_model and self._cached_model.device.type == "cuda"
        max_byte_count = MAX_RECOMPUTABLE_BYTES * (GPU_CACHE_FACTOR if is_on_gpu else 1)
        return key in self._features or self._byte_count + byte_count <= max_byte_count

    def _evict_other_commands(self, command_id: str) -> None:
        if command_id != self._command_id:
            self._command_id, self._features, self._byte_count = command_id, {}, 0

    def _count_samples(self, model: nn.Module, inputs: object, outputs: object) -> None:
        self.samples_passed += len(outputs) if isinstance(outputs, Tensor) else 0
