"""A client during one query: the operations that handlers are written in."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from fedunlearn.core.seeds import derive_seed
from fedunlearn.federation.client.model_cache import ModelCache
from fedunlearn.federation.client.model_runner import ModelRunner, unwrap_model
from fedunlearn.federation.client.partition import RowPartition
from fedunlearn.federation.client.protection import RowProtection
from fedunlearn.messages import Curvature, QueryContext, SalsaStep, Train
from fedunlearn.numerics.curvature.diagonal import compute_hessian_diagonal
from fedunlearn.numerics.models.adapter import toggle_adapter
from fedunlearn.numerics.models.batching import BatchTransform, select_rows, sort_by_length
from fedunlearn.numerics.models.blocked_layout import use_blocked_layout
from fedunlearn.numerics.models.relearn_net import RelearnNet
from fedunlearn.numerics.models.weights import Weights, get_trainable_parameters
from fedunlearn.numerics.tasks.base import Task
from fedunlearn.numerics.tasks.registry import build_task
from fedunlearn.numerics.training import local, salsa
from fedunlearn.numerics.training.optimizers import (
    GradientMeter,
    LocalTrainingConfig,
    add_proximal_term,
)

MAX_BATCH_VALUES = 2**24
MAX_SEQUENCES_PER_BATCH = 128
# The forget set is small and decides the mask, so it gets more backward passes for each sample.
FORGET_EFFORT = {"importance": 0.7, "probe": 3.0}


class Site:
    """A client during one query, as its handlers see it.

    Attributes:
        partition: Which rows are retained, held out, or to be forgotten.
        protection: Which rows a sum may use, and with which weights.
        runner: The model, and the inputs in the form that it takes.
        mean_gradient: The mean gradient of a round, once `fit` has measured it.
    """

    def __init__(
        self,
        partition: RowPartition,
        cache: ModelCache,
        *,
        protection: RowProtection | None = None,
        use_features: bool = False,
    ) -> None:
        self.partition = partition
        self.protection = protection or RowProtection(partition)
        self.runner = ModelRunner(partition, cache, use_features)
        self.name = partition.name
        self.query_context = partition.query_context
        self.policy = partition.policy
        self.dataset = partition.dataset
        self.targets = partition.dataset.truth
        self.inputs = self.runner.inputs
        self.device = self.runner.device
        self.mean_gradient: Weights = {}

    def replace_query_context(self, query_context: QueryContext) -> Site:
        """Return a site with the same rows and kind of protection, under `query_context`."""
        dataset = self.partition.source_dataset
        partition = RowPartition(self.name, dataset, query_context, self.policy)
        protection = replace(self.protection, partition=partition)
        return Site(partition, self.runner.cache, protection=protection)

    @property
    def retained(self) -> Tensor:
        """Return the indices of the training rows that no request names."""
        return self.partition.retained_indices

    @property
    def forget(self) -> Tensor:
        """Return the indices of the trained rows that the current request names."""
        return self.partition.forget_indices

    @property
    def transform(self) -> BatchTransform:
        """Return the transform that prepares a batch for the model that `load` returned."""
        return self.runner.transform

    @cached_property
    def task(self) -> Task:
        """Return the run's task, with class weights that no single row dominates."""
        task_spec, model_spec = self.query_context.task, self.query_context.model
        self.policy.require_allowed(task_spec.target)
        search_path = None
        if model_spec:
            search_path = self.policy.restrict_model_spec(model_spec).search_path
        return self.protection.cap_class_weights(build_task(task_spec, search_path))

    @cached_property
    def sampling_weights(self) -> Tensor | None:
        """Return each row's weight in the client's sampler, or None if it shuffles uniformly."""
        weights = self.dataset.sampling_weights
        return None if weights is None else torch.tensor(weights)

    @cached_property
    def holdout_weights(self) -> tuple[Tensor, np.ndarray]:
        """Return the retained holdout rows that have score weights, and those with a mean of 1."""
        weights = self.protection.draw_score_weights(self.partition.retained_holdout_mask)
        indices = np.flatnonzero(weights)
        return torch.from_numpy(indices), weights[indices] * len(indices) / (weights.sum() or 1)

    def reset_query_state(self) -> None:
        """Clear what the last query recorded or computed, so that the site can be kept."""
        self.inputs.source = self.runner.raw_inputs  # releases a backbone's features
        self.inputs.used_mask.fill(False)
        self.mean_gradient = {}

    def load(self, weights: Weights) -> nn.Module:
        """Return the run's model with `weights`, on this client's device."""
        return self.runner.load_model(weights)

    def forget_part(self, of_classes: bool) -> Tensor:
        """Return the forget rows of the requested classes if `of_classes`, or else the others."""
        return self.partition.select_forget_indices(of_classes)

    def padded_split(self, forget: Tensor | None = None) -> tuple[Tensor | None, Tensor | None]:
        """Return the forget rows, padded to the minimum count, and the other retained rows.

        A part that cannot meet the minimum is None. `forget` defaults to all forget rows.
        """
        return self.protection.pad_forget_indices(self.forget if forget is None else forget)

    def padded_forget(self, forget: Tensor | None = None) -> Tensor:
        """Return the forget rows, then their padding, with the repetitions that the audit needs."""
        # With subject ids, a client without forget rows is queried too. Its reply has the weight 0.
        padded, _ = self.protection.pad_forget_indices(
            self.forget if forget is None else forget,
            pad_empty=bool(self.query_context.forget.subject_ids),
        )
        return self.forget if padded is None else self.resample_indices(padded, keep_all=True)

    def resample_indices(
        self, indices: Tensor, seed: int | None = None, *, keep_all: bool = False
    ) -> Tensor:
        """Return the rows to use for a sum over `indices`: see `RowProtection.resample_indices`."""
        return self.protection.resample_indices(indices, seed, keep_all=keep_all)

    def iterate_batches(
        self, sample_indices: Tensor, batch_size: int = 1024
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield inputs and targets. Sequences are sorted by length, to need little padding."""
        values_per_row = math.prod(self.inputs.shape[1:])
        batch_size = min(batch_size, max(64, MAX_BATCH_VALUES // values_per_row))
        if self.inputs.lengths is not None:
            sample_indices = sample_indices[sort_by_length(self.inputs, sample_indices)]
            batch_size = min(batch_size, MAX_SEQUENCES_PER_BATCH)
        return (
            (select_rows(self.inputs, batch), select_rows(self.targets, batch))
            for batch in sample_indices.split(batch_size)
        )

    def compute_loss(
        self, model: nn.Module, sample_indices: Tensor, targets: Tensor | None = None
    ) -> Tensor:
        """Return the mean loss on `sample_indices`, against `targets` or the rows' own."""
        inputs = self.transform(select_rows(self.inputs, sample_indices))
        if targets is None:
            targets = select_rows(self.targets, sample_indices)
        return self.task.compute_batch_loss(model, inputs, targets)

    def train_local_model(
        self,
        model: nn.Module,
        sample_indices: Tensor,
        local_config: LocalTrainingConfig,
        scale_indices: Tensor | None = None,
    ) -> float:
        """Train `model` on `sample_indices`, and return the mean loss.

        The scale of the watermarks is estimated from `scale_indices`, by default the same rows.
        """
        self.protection.require_minimum(sample_indices)
        scale_indices = sample_indices if scale_indices is None else scale_indices
        train_epochs = partial(
            local.train_epochs,
            model,
            self.transform,
            min_sample_count=self.protection.count_min_rows(sample_indices),
            task=self.task,
        )
        arguments = self.targets, sample_indices, local_config, self.sampling_weights
        strength = local_config.marks
        if not strength or self.runner.split is not None:  # features are watermarked already
            return train_epochs(self.inputs, *arguments)
        with self.runner.use_watermarked_inputs(model, scale_indices, strength) as inputs:
            if inputs is not None:
                return train_epochs(inputs, *arguments)
        watermarker = self.runner.build_watermarker(model, scale_indices, strength)
        keys = self.partition.watermark_keys
        return train_epochs(
            self.inputs,
            *arguments,
            apply_watermarks=lambda x, batch: watermarker.apply_watermarks(x, keys[batch]),
        )

    def select_training_rows(self, seed: int) -> Tensor:
        """Return the rows for the round with `seed`, and record that they are trained on."""
        sample_indices = self.resample_indices(self.retained, seed)
        self.partition.record_training()
        return sample_indices

    def fit(self, model: nn.Module, query: Train) -> float:
        """Train `model` for one round on the retained rows, and return the mean loss.

        A Flower app's own training step takes the place of ours.
        """
        sample_indices = self.select_training_rows(query.seed)
        local_config, custom_step = query.local_config, self.dataset.custom_train_step
        meter = GradientMeter(get_trainable_parameters(model) if query.with_gradient else {})
        with meter, add_proximal_term(model.parameters(), local_config.proximal):
            if custom_step is None:
                # Cached features must not depend on the query that has computed them.
                layers = [] if self.runner.split else self.runner.cache.get_blocked_layers()
                with use_blocked_layout(layers):
                    loss = self.train_local_model(
                        model, sample_indices, local_config, self.retained
                    )
            else:
                watermarks = None
                if strength := local_config.marks:
                    watermarker = self.runner.build_watermarker(model, self.retained, strength)
                    watermarks = watermarker, self.partition.watermark_keys
                with toggle_adapter(unwrap_model(model), enabled=False):
                    loss = custom_step(model, sample_indices.tolist(), local_config.lr, watermarks)
                model.to(self.device)  # Lightning leaves it on the CPU
                self.inputs.used_mask[sample_indices.numpy()] = True
        self.mean_gradient.update(meter.compute_mean())
        merged_model = model.merged() if isinstance(model, RelearnNet) else model
        if query.recompute_batch_norm:
            local.recompute_batch_norm_statistics(
                merged_model,
                self.transform,
                self.inputs,
                sample_indices,
                local_config.batch_size,
                min_sample_count=self.protection.count_min_rows(sample_indices),
            )
        return loss

    def hessian_diagonal(
        self, model: nn.Module, rows: Tensor | None, query: Curvature, part: str
    ) -> Weights | None:
        """Return the Hessian diagonal summed over `rows`, or None if `rows` is None.

        `part` is "forget" or "retain". Retained rows are subsampled to `query.sample_fraction`.
        """
        if rows is None:
            return None
        is_forget = part == "forget"
        sample_indices = self.protection.subsample_indices(
            self.resample_indices(rows, keep_all=is_forget),
            1.0 if is_forget else query.sample_fraction,
        )
        sums = compute_hessian_diagonal(
            model,
            self.iterate_batches(sample_indices, 4096),
            query.estimator,
            effort=FORGET_EFFORT.get(query.estimator) if is_forget else None,
            min_samples=self.protection.count_min_rows(sample_indices),
            seed=derive_seed(query.seed, self.name, part),
            task=self.task,
        )
        return {name: total.mul_(len(rows) / len(sample_indices)) for name, total in sums.items()}

    def salsa(self, model: nn.Module, rows: Tensor, query: SalsaStep) -> None:
        """Apply SALSA's label-free update to `model`, from the inputs of `rows`."""
        self.protection.require_minimum(rows)
        salsa.unlearn_inputs(
            model,
            self.transform,
            self.inputs,
            rows,
            query.schedule,
            query.classes,
            min_sample_count=self.protection.count_min_rows(rows),
        )
