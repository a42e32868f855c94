"""The size of a simulation's training, from which its cohorts, threads and engine follow.

All rules depend on sizes and never on timings, so the same command always gets the same result.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

import torch

from fedunlearn.core.config.model_settings import NEWTON
from fedunlearn.federation.server.federation import Federation
from fedunlearn.federation.server.participants import Participants
from fedunlearn.federation.server.training import build_local_config
from fedunlearn.messages import Train
from fedunlearn.numerics.generators import create_generator, use_global_seed
from fedunlearn.numerics.models import encoding
from fedunlearn.numerics.models.backbone import split_frozen_backbone
from fedunlearn.numerics.models.batching import (
    BatchTransform,
    choose_device,
    use_eval_mode,
)
from fedunlearn.numerics.models.validation import make_example_batch
from fedunlearn.numerics.models.weights import copy_model
from fedunlearn.numerics.training.optimizers import LocalTrainingConfig
from fedunlearn.numerics.training.replicas import measure_activation_bytes
from fedunlearn.numerics.training.sequential import (
    MAX_STACKED_MULTIPLY_ADDS,
    count_layer_multiply_adds,
    count_step_rows,
)
from fedunlearn.numerics.training.stacked import can_stack_model, can_stack_task

# Approximate training costs on one core: per client, per batch, and per multiply-add.
CLIENT_SECONDS, BATCH_SECONDS, MULTIPLY_ADD_SECONDS = 2e-3, 5e-4, 1e-10
STACKED_BATCH_SECONDS = 5e-5
HESSIAN_ENTRY_SECONDS = 2e-11  # per row
GPU_SPEEDUP = 100
MIN_MULTIPLY_ADDS_PER_THREAD = 2**22  # of a step; with fewer, threads mostly wait for each other

MIN_COHORT_SIZE, MAX_COHORT_SIZE = 4, 256
# Clients that are too large to stack take turns, if the overhead per client is significant.
MAX_SEQUENTIAL_COHORT_SIZE, MAX_SEQUENTIAL_CLIENT_SECONDS = 16, 20 * CLIENT_SECONDS
MIN_ROW_COUNT_RATIO = 0.6  # of a cohort's smallest client to its largest, which limits padding
MAX_COHORT_VALUES = 2**25  # of the inputs of all its steps
MIN_PARALLEL_COHORT_COUNT = 16

REPLICA_MEMORY_FRACTION = 0.4  # of the GPU, for all replicas together
REPLICA_COPY_COUNT = 4  # that a replica holds of its weights, activations and inputs


@dataclass(frozen=True)
class StackingLimits:
    """The sizes within which a cohort is faster than its clients one by one, on one device."""

    min_client_count: int  # of a round
    max_client_multiply_adds: int  # in a step
    max_cohort_multiply_adds: int  # in a step
    # A round of longer cohorts is split into `MIN_PARALLEL_COHORT_COUNT`, for Ray's workers.
    max_serial_seconds: float


STACKING_LIMITS = {
    "cpu": StackingLimits(16, MAX_STACKED_MULTIPLY_ADDS, 2**26, 0.05),
    "cuda": StackingLimits(16, 2**23, 2**26, 0.05),
}


@dataclass(frozen=True)
class Workload:
    """The model and the clients of `federation`, by their sizes."""

    federation: Federation
    max_replica_count: int = 0

    def limit_thread_count(self, thread_count: int) -> int:
        """Return the number of threads, up to `thread_count`, that a step has enough work for."""
        train, row_counts = self.federation.train, self._list_row_counts()
        step_multiply_adds = self.sample_multiply_adds * train.batch_size
        if train.optimizer == NEWTON:  # a step computes the Hessian of all of a client's rows
            step_multiply_adds = self.sample_multiply_adds**2 * max(row_counts, default=0)
        return max(1, min(thread_count, int(step_multiply_adds / MIN_MULTIPLY_ADDS_PER_THREAD)))

    def estimate_task_seconds(self, thread_count: int) -> list[float]:
        """Return the seconds of each of a round's tasks, which are cohorts or single clients."""
        if self.federation.train.optimizer == NEWTON:
            row_seconds = self.sample_multiply_adds**2 * HESSIAN_ENTRY_SECONDS / thread_count
            return [CLIENT_SECONDS + count * row_seconds for count in self._list_row_counts()]
        clients, config = self.federation.clients, build_local_config(self.federation.train)
        privacy, cohorts = self.federation.privacy, [[name] for name in clients.all_clients]
        if not (privacy.masks_replies or privacy.has_budget):
            cohorts = self.group_clients(clients.all_clients, clients, config)
        return [
            CLIENT_SECONDS
            + self._estimate_seconds(clients[names[0]].retained, config, len(names), thread_count)
            for names in cohorts
        ]

    def group_clients(
        self, names: Sequence[str], clients: Participants, config: LocalTrainingConfig
    ) -> list[list[str]]:
        """Split `names`, which are best sorted by size, into consecutive cohorts."""
        if len(names) < self._limits.min_client_count or not self._supports_inputs(config):
            return [[name] for name in names]
        cohorts, start = [], 0
        while start < len(names):
            max_size = self._get_max_cohort_size(clients[names[start]].retained, config, len(names))
            cohort = _take_similar_clients(names[start : start + max_size], clients)
            if len(cohort) < MIN_COHORT_SIZE or not self._is_stackable:
                cohort = [names[start]]
            cohorts.append(cohort)
            start += len(cohort)
        return cohorts

    def count_replicas(self, query: Train) -> int:
        """Return how many single clients can train concurrently on a GPU, which may be none.

        The count does not affect the results, so it may depend on the GPU's memory.
        """
        config = query.local_config
        has_hooks = query.packed_mask or query.with_gradient or config.proximal
        if has_hooks or query.recompute_batch_norm or not self.supports_replicas:
            return 0
        row_count = max([1, *self._list_row_counts()])
        batch_size = min(config.adapt_to_sample_count(row_count).batch_size, row_count)
        replica_bytes = REPLICA_COPY_COUNT * (
            sum(tensor.nbytes for tensor in self.federation.model.parameters())
            + batch_size * (self._activation_bytes or 0)
            + row_count * max(1, config.epochs) * self._input_width * torch.float32.itemsize
        )
        total_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
        count = int(REPLICA_MEMORY_FRACTION * total_bytes / replica_bytes)
        return min(self.max_replica_count, count)

    @cached_property
    def supports_replicas(self) -> bool:
        """Return whether clients are on a GPU, and their steps can be replayed from CUDA graphs."""
        federation = self.federation
        return (
            self.max_replica_count > 0
            and self._device_type == "cuda"
            and not (federation.spec.fields or federation.spec.integer_inputs)
            and not federation.setup.frozen_weights
            and not federation.spec.task.class_weights  # each client caps them differently
            and all(metadata.fixed_inputs for metadata in federation.clients.values())
            and self._activation_bytes is not None
        )

    @cached_property
    def _activation_bytes(self) -> int | None:
        federation, device = self.federation, torch.device("cuda")
        model, example = copy_model(federation.model), make_example_batch(federation.spec)
        with use_global_seed(0, device):
            return measure_activation_bytes(model, federation.task, example, device)

    @cached_property
    def _input_width(self) -> int:
        spec = self.federation.spec
        return encoding.get_encoded_width(spec.columns) if spec.columns else math.prod(spec.shape)

    @cached_property
    def sample_multiply_adds(self) -> float:
        """Return the multiply-adds per sample: one per weight and position that it applies to."""
        federation = self.federation
        model, example = copy_model(federation.model), make_example_batch(federation.spec).x
        transform, parameters = BatchTransform.plain(model), list(model.parameters())
        if federation.query_context.fixed_inputs and (
            parts := split_frozen_backbone(model, transform(example))
        ):
            with torch.no_grad(), use_eval_mode(model):  # clients cache the backbone's features
                example = parts.backbone(transform(example))
            model = parts.head
            parameters = [tensor for tensor in parameters if tensor.requires_grad]
        parameter_count = sum(tensor.numel() for tensor in parameters)
        return max(count_layer_multiply_adds(model, example), parameter_count)

    @cached_property
    def _device_type(self) -> str:
        return choose_device(self.federation.query_context.device).type

    @property
    def _limits(self) -> StackingLimits:
        return STACKING_LIMITS[self._device_type]

    @cached_property
    def _is_stackable(self) -> bool:
        """Return whether the task and the model can be stacked, by a probe on synthetic rows."""
        model, spec = copy_model(self.federation.model), self.federation.spec
        example = make_example_batch(spec).x
        if spec.columns:  # synthetic rows have no known category, so their encodings may be equal
            width = encoding.get_encoded_width(spec.columns)
            example = torch.rand(2, width, generator=create_generator(0, "example"))
        with encoding.bypass_table_encoder(model) if spec.columns else nullcontext():
            example = BatchTransform.plain(model)(example)
            return can_stack_task(self.federation.task) and can_stack_model(model, example)

    def _list_row_counts(self) -> list[int]:
        return [metadata.retained for metadata in self.federation.clients.values()]

    def _supports_inputs(self, config: LocalTrainingConfig) -> bool:
        """Return whether rows are of one shape, and need no backbone or watermarks inside it."""
        spec, has_backbone = self.federation.spec, self.federation.setup.frozen_weights
        return not (spec.fields or has_backbone or (spec.integer_inputs and config.marks))

    def _get_max_cohort_size(
        self, row_count: int, config: LocalTrainingConfig, client_count: int
    ) -> int:
        """Return how many clients with `row_count` rows may form a cohort, of `client_count`."""
        row_count = max(1, row_count)
        step_multiply_adds = self.sample_multiply_adds * count_step_rows(row_count, config)
        config = config.adapt_to_sample_count(row_count)
        is_sequential = step_multiply_adds > self._limits.max_client_multiply_adds
        is_short = self._estimate_seconds(row_count, config, 1) < MAX_SEQUENTIAL_CLIENT_SECONDS
        if is_sequential and not (is_short and self._device_type == "cpu"):
            return 1
        client_seconds = (
            self._estimate_seconds(row_count, config, MAX_COHORT_SIZE) / MAX_COHORT_SIZE
        )
        max_sizes = (
            MAX_SEQUENTIAL_COHORT_SIZE
            if is_sequential
            else min(MAX_COHORT_SIZE, self._limits.max_cohort_multiply_adds / step_multiply_adds),
            MAX_COHORT_VALUES / (row_count * max(1, config.epochs) * self._input_width),
            max(
                self._limits.max_serial_seconds / client_seconds,
                client_count / MIN_PARALLEL_COHORT_COUNT,
            ),
        )
        return max(1, int(min(max_sizes)))

    def _estimate_seconds(
        self, row_count: int, config: LocalTrainingConfig, cohort_size: int, thread_count: int = 1
    ) -> float:
        """Return the seconds of the steps of `cohort_size` clients with `row_count` rows each."""
        speedup = GPU_SPEEDUP if self._device_type == "cuda" else thread_count
        row_seconds = self.sample_multiply_adds * MULTIPLY_ADD_SECONDS / speedup
        step_seconds = BATCH_SECONDS + (cohort_size - 1) * STACKED_BATCH_SECONDS / speedup
        step_count = math.ceil(row_count / config.batch_size)
        return config.epochs * (cohort_size * row_count * row_seconds + step_count * step_seconds)


def _take_similar_clients(names: Sequence[str], clients: Participants) -> list[str]:
    """Return the leading `names` that have fixed inputs, and nearly as many rows as the first."""
    max_row_count = clients[names[0]].retained

    def is_similar(name: str) -> bool:
        metadata = clients[name]
        has_similar_size = MIN_ROW_COUNT_RATIO * max_row_count <= metadata.retained <= max_row_count
        return has_similar_size and metadata.fixed_inputs

    return list(takewhile(is_similar, names))
