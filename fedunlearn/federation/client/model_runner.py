"""A client's model, and the inputs that it takes: raw, watermarked, or a backbone's features."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from hashlib import sha256

import torch
from safetensors.torch import save
from torch import Tensor, nn

from fedunlearn.core import atomic
from fedunlearn.core.errors import QueryDeclinedError
from fedunlearn.federation.client.inputs import BackboneFeatures, TrackedInputs
from fedunlearn.federation.client.model_cache import MAX_FEATURE_BYTES, CachedModel, ModelCache
from fedunlearn.federation.client.partition import RowPartition, to_indices
from fedunlearn.numerics.models import encoding
from fedunlearn.numerics.models.backbone import ModelSplit
from fedunlearn.numerics.models.batching import (
    BatchTransform,
    choose_device,
    map_batches,
    select_rows,
)
from fedunlearn.numerics.models.relearn_net import RelearnNet
from fedunlearn.numerics.models.weights import Weights, hash_weights
from fedunlearn.numerics.training.watermarks import (
    ROUGHNESS_SAMPLE_COUNT,
    SCALE_SAMPLE_COUNT,
    Watermarker,
)

# Takes a batch's positions among the requested rows, and its transformed inputs.
type BatchFunction = Callable[[Tensor, Tensor], Tensor]
FEATURE_ITEM_BYTES = 4


class ModelRunner:
    """Loads the run's model, and provides the rows of `partition` in the form that it takes.

    With `use_features`, a model with a frozen backbone is loaded as its head, and `inputs` then
    holds the backbone's features. Those of retained rows are watermarked, as in training.
    """

    transform: BatchTransform  # prepares a batch for the model that `load_model` returned

    def __init__(self, partition: RowPartition, cache: ModelCache, use_features: bool) -> None:
        self.partition = partition
        self.query_context = partition.query_context
        self.cache = cache
        self.device = choose_device(partition.policy.device)
        self.raw_inputs = partition.dataset.inputs
        self.inputs = TrackedInputs(self.raw_inputs)
        self.use_features = use_features and partition.dataset.has_deterministic_inputs
        self.split: ModelSplit | None = None  # set while `inputs` holds features

    def load_model(self, weights: Weights) -> nn.Module:
        """Return the run's model, or its head, with `weights` on this client's device."""
        cached = self.get_cached_model(self.cache)
        if self.query_context.frozen_hash and cached.frozen_weights.keys() - weights.keys():
            if (restored := self.restore_frozen_weights()) is None:
                raise QueryDeclinedError(
                    "Its copy of the frozen weights is missing. Run the command again.",
                    code="frozen-weights-missing",
                )
            cached = restored
        cached.model.zero_grad()
        cached.load_weights(weights)
        self.transform, self.inputs.source, self.split = cached.transform, self.raw_inputs, None
        fixed_inputs = self.query_context.fixed_inputs
        if not (self.use_features and cached.frozen_hash and fixed_inputs and cached.split):
            return cached.model
        row_count, feature_count = len(self.raw_inputs), cached.split.feature_count
        if FEATURE_ITEM_BYTES * row_count * feature_count > MAX_FEATURE_BYTES:
            return cached.model

        partition = self.partition
        other_indices = to_indices(partition.present_mask & ~partition.retained_mask)
        groups = other_indices, partition.retained_indices
        strengths = 0.0, fixed_inputs.watermark_strength

        def compute_group(index: int) -> Tensor:
            keys = partition.watermark_keys[groups[index]]
            return self._get_features(groups[index], keys, strengths[index])

        self.split, self.transform = cached.split, BatchTransform.plain(cached.split.head)
        self.inputs.source = BackboneFeatures((row_count, feature_count), groups, compute_group)
        return self.split.head

    def restore_frozen_weights(self) -> CachedModel | None:
        """Return the model with the frozen weights that the query names, or None without them."""
        expected_hash = self.query_context.frozen_hash or ""
        path = self.partition.policy.get_frozen_weights_path(expected_hash)
        return self.cache.restore_frozen_weights(
            self.get_cached_model(self.cache), expected_hash, path, self.raw_inputs
        )

    def store_frozen_weights(self, weights: Weights) -> bool:
        """Store `weights` for later commands if they have the query's hash. Return whether so."""
        cached, expected_hash = (
            self.get_cached_model(self.cache),
            self.query_context.frozen_hash or "",
        )
        cached.load_frozen_weights(weights)
        if not cached.has_frozen_weights(expected_hash):
            return False
        path = self.partition.policy.get_frozen_weights_path(expected_hash)
        atomic.write_file(path, save(weights))
        return True

    @torch.no_grad()
    def build_watermarker(
        self, model: nn.Module, sample_indices: Tensor, strength: float
    ) -> Watermarker:
        """Return a watermarker whose scale is estimated from the first of `sample_indices`."""
        needs_roughness = len(self.raw_inputs.shape) >= 4 or self.partition.dataset.columns
        sample_count = ROUGHNESS_SAMPLE_COUNT if needs_roughness else SCALE_SAMPLE_COUNT
        sample = select_rows(self.raw_inputs, sample_indices[:sample_count])
        spec = self.query_context.model
        code_features = spec.code_features if spec else ()
        return Watermarker.for_model(unwrap_model(model), sample, strength, code_features)

    @contextmanager
    def use_watermarked_inputs(
        self, model: nn.Module, sample_indices: Tensor, strength: float
    ) -> Iterator[TrackedInputs | None]:
        """Yield all rows, watermarked for training on `sample_indices`, from the cache.

        It yields None if they cannot be cached. `model` accepts them inside the block only.
        """
        raw_inputs, base_model = self.raw_inputs, unwrap_model(model)
        fixed_inputs, spec = self.query_context.fixed_inputs, self.query_context.model
        columns = spec.columns if spec else None
        cache_key = (
            self.partition.name,
            "watermarked",
            self.query_context.record is None,
            strength,
            sha256(sample_indices.numpy().data).digest(),
            hash_weights(encoding.get_table_statistics(base_model)),
        )
        byte_count = 0
        if columns:
            item_size = next(base_model.parameters()).itemsize
            byte_count = len(raw_inputs) * encoding.get_encoded_width(columns) * item_size
        elif isinstance(raw_inputs, Tensor) and raw_inputs.is_floating_point():
            byte_count = raw_inputs.nbytes
        if not (
            fixed_inputs
            and self.use_features
            and byte_count
            and self.cache.can_cache_recomputable(fixed_inputs.command_id, cache_key, byte_count)
        ):
            yield None
            return

        def compute_watermarked_inputs() -> Tensor:
            if isinstance(raw_inputs, Tensor):
                inputs = raw_inputs
            else:
                inputs = select_rows(raw_inputs, torch.arange(len(raw_inputs)))
            watermarker = self.build_watermarker(model, sample_indices, strength)
            inputs = self.transform(inputs) if columns else inputs
            return watermarker.add_to_inputs(inputs, self.partition.watermark_keys).to(self.device)

        with encoding.bypass_table_encoder(base_model):
            watermarked = self.cache.get_features(
                fixed_inputs.command_id, cache_key, compute_watermarked_inputs
            )
            yield TrackedInputs(watermarked, self.inputs.used_mask)

    def map_watermarked_batches(
        self,
        model: nn.Module,
        sample_indices: Tensor,
        keys: Tensor,
        strength: float,
        function: BatchFunction,
    ) -> Tensor:
        """Return the outputs of `function` on `sample_indices`, watermarked with `keys`.

        A negative `strength` negates each watermark.
        """
        if self.split is None:
            return self._map_raw_batches(
                model, self.transform, sample_indices, keys, strength, function
            )
        if strength:
            features = self._get_features(sample_indices, keys, strength)
        else:
            features = select_rows(self.inputs.source, sample_indices)

        def process_batch(positions: Tensor) -> Tensor:
            return function(positions, self.transform(features[positions]))

        return map_batches(model, features, torch.arange(len(features)), process_batch)

    def get_device_inputs(self) -> TrackedInputs | None:
        """Return all rows from the cache on a GPU, or None if they cannot be kept there."""
        raw_inputs, fixed_inputs = self.raw_inputs, self.query_context.fixed_inputs
        if self.device.type == "cpu" or not (fixed_inputs and isinstance(raw_inputs, Tensor)):
            return None
        cache_key = self.partition.name, "raw", self.query_context.record is None
        if not self.cache.can_cache_recomputable(
            fixed_inputs.command_id, cache_key, raw_inputs.nbytes
        ):
            return None
        inputs = self.cache.get_features(
            fixed_inputs.command_id, cache_key, lambda: raw_inputs.to(self.device)
        )
        return TrackedInputs(inputs, self.inputs.used_mask)

    def get_cached_model(self, cache: ModelCache) -> CachedModel:
        """Return the run's model from `cache`, as far as this client's policy allows it."""
        if (spec := self.query_context.model) is None:
            raise QueryDeclinedError("The server named no model.", code="model-spec-missing")
        spec = self.partition.policy.restrict_model_spec(spec)
        return cache.get_model(spec, self.device, self.raw_inputs)

    def _get_features(self, sample_indices: Tensor, keys: Tensor, strength: float) -> Tensor:
        """Return the backbone's features of `sample_indices`, watermarked with `keys`."""
        cached, split = self.get_cached_model(self.cache), self.split
        fixed_inputs = self.query_context.fixed_inputs
        assert split is not None and fixed_inputs is not None

        def compute_features() -> Tensor:
            with torch.random.fork_rng(devices=[]):  # or a cache miss would change the batches
                return self._map_raw_batches(
                    cached.model,
                    cached.transform,
                    sample_indices,
                    keys,
                    strength,
                    lambda _, inputs: split.backbone(inputs),
                )

        digest = sha256(torch.cat([sample_indices, keys]).numpy().data).digest()
        cache_key = self.partition.name, strength, digest
        return self.cache.get_features(fixed_inputs.command_id, cache_key, compute_features)

    def _map_raw_batches(
        self,
        model: nn.Module,
        transform: BatchTransform,
        sample_indices: Tensor,
        keys: Tensor,
        strength: float,
        function: BatchFunction,
    ) -> Tensor:
        # These watermarks may be trained on, so their scale must not depend on requested rows.
        partition = self.partition
        if len(sample_indices) and partition.retained_mask[sample_indices.numpy()].all():
            scale_indices = partition.retained_indices
        else:
            scale_indices = to_indices(partition.present_mask)
        watermarker = self.build_watermarker(model, scale_indices, abs(strength))
        sign = -1 if strength < 0 else 1

        def process_batch(positions: Tensor) -> Tensor:
            inputs = select_rows(self.raw_inputs, sample_indices[positions])
            with watermarker.apply_watermarks(inputs, keys[positions], sign) as watermarked:
                return function(positions, transform(watermarked))

        return map_batches(model, self.raw_inputs, sample_indices, process_batch)


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return the model inside a `RelearnNet`, or any other `model` itself."""
    return model.model if isinstance(model, RelearnNet) else model
