"""One round of training for a cohort: simulated clients that take their steps together."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from fedunlearn.federation.client.handlers import build_update
from fedunlearn.federation.client.holdout_loss import sum_holdout_loss
from fedunlearn.federation.client.mechanisms import PrivacyMechanism
from fedunlearn.federation.client.site import Site
from fedunlearn.messages import GRADIENT, Train, Update
from fedunlearn.numerics.generators import use_global_seed
from fedunlearn.numerics.models import encoding
from fedunlearn.numerics.models.batching import select_rows
from fedunlearn.numerics.models.blocked_layout import use_blocked_layout
from fedunlearn.numerics.models.relearn_net import RelearnNet
from fedunlearn.numerics.models.weights import hash_weights
from fedunlearn.numerics.training import local
from fedunlearn.numerics.training.augmentation import augment_batch
from fedunlearn.numerics.training.optimizers import LocalTrainingConfig
from fedunlearn.numerics.training.sequential import (
    MAX_STACKED_MULTIPLY_ADDS,
    count_step_rows,
    train_sequentially,
)
from fedunlearn.numerics.training.stacked import ClientBatches, train_stacked
from fedunlearn.numerics.training.watermarks import Watermarker

type Epochs = Iterator[tuple[np.ndarray, list[int]]]  # of `local.iterate_shuffled_epochs`


class CohortMember:
    """A site, with the values that are the same in all rounds under its query context."""

    def __init__(self, site: Site) -> None:
        self.site, self.inputs = site, site.inputs
        self.watermarker: Watermarker | None = None  # set if `inputs` lack their watermarks
        self._watermark_settings: tuple[float, str] | None = None

    def prepare_watermarks(self, model: nn.Module, strength: float, statistics_hash: str) -> None:
        """Watermark the inputs in advance if the cache allows it, and else build a watermarker."""
        if self._watermark_settings == (strength, statistics_hash):
            return
        site, inputs, watermarker = self.site, None, None
        if strength:
            with site.runner.use_watermarked_inputs(model, site.retained, strength) as inputs:
                if inputs is None:
                    watermarker = site.runner.build_watermarker(model, site.retained, strength)
        else:
            inputs = site.runner.get_device_inputs()
        self.inputs = site.inputs if inputs is None else inputs
        self.watermarker, self._watermark_settings = watermarker, (strength, statistics_hash)

    def draw_batches(self, query: Train) -> ClientBatches:
        """Return the batches of `Site.fit`. This reseeds the global generator."""
        site = self.site
        sample_indices, min_row_count = self._exact_rows or self._select_rows(query.seed)
        config = query.local_config.adapt_to_sample_count(len(sample_indices))
        torch.default_generator.manual_seed(site.protection.derive_query_seed(query.seed))
        epochs = local.iterate_shuffled_epochs(
            sample_indices, config.batch_size, config.epochs, site.sampling_weights, min_row_count
        )
        inputs, targets = self.inputs.source, site.targets
        is_final = not (self.watermarker or config.shift or config.flip)
        if is_final and isinstance(inputs, Tensor) and isinstance(targets, Tensor):
            indices, batch_sizes = _concatenate_epochs(epochs)
            self.inputs.record_use(indices)
        else:
            inputs, targets, batch_sizes = self._compute_batches(epochs, config)
            indices = np.arange(len(inputs))
        logit_offsets = None
        if config.class_counts:
            labels = select_rows(site.targets, torch.from_numpy(sample_indices))
            logit_offsets = local.compute_logit_offsets(labels, config.class_counts)
        return ClientBatches(
            inputs=inputs.to(site.device, non_blocking=True),
            targets=targets,
            sample_indices=indices,
            batch_sizes=batch_sizes,
            weight=site.retained.numel(),
            lr=config.lr,
            weight_decay=config.weight_decay,
            task=site.task,
            logit_offsets=logit_offsets,
        )

    @cached_property
    def _exact_rows(self) -> tuple[np.ndarray, int] | None:
        """Return the result of `_select_rows` if the audit resamples no round, and else None."""
        rows, protection = self._select_rows(0), self.site.protection
        return None if protection.register_sum(self.site.partition.retained_mask) else rows

    def _select_rows(self, seed: int) -> tuple[np.ndarray, int]:
        """Return a round's rows, and how many of them meet the minimum sample count."""
        sample_indices = self.site.select_training_rows(seed)
        return sample_indices.numpy(), self.site.protection.count_min_rows(sample_indices)

    def _compute_batches(
        self, epochs: Epochs, config: LocalTrainingConfig
    ) -> tuple[Tensor, Tensor, list[int]]:
        """Return the augmented and watermarked inputs of all steps, their targets and sizes."""
        site, input_parts, target_parts, batch_sizes = self.site, [], [], []
        for indices, sizes in epochs:
            batch_sizes += sizes
            epoch = torch.from_numpy(indices)
            inputs, targets = augment_batch(
                select_rows(self.inputs, epoch), select_rows(site.targets, epoch), config, sizes
            )
            if watermarker := self.watermarker:
                inputs = site.transform(inputs) if watermarker.kind == "table" else inputs
                inputs = watermarker.add_to_inputs(inputs, site.partition.watermark_keys[epoch])
            input_parts.append(inputs)
            target_parts.append(targets)
        return torch.cat(input_parts), torch.cat(target_parts), batch_sizes


def _concatenate_epochs(epochs: Epochs) -> tuple[np.ndarray, list[int]]:
    indices, batch_sizes = next(epochs)
    for epoch_indices, epoch_batch_sizes in epochs:
        indices, batch_sizes = np.append(indices, epoch_indices), batch_sizes + epoch_batch_sizes
    return indices, batch_sizes


def train_cohort(
    members: Sequence[CohortMember], query: Train, mechanism: PrivacyMechanism
) -> Update:
    """Return one update in place of those of all `members`: their mean, with their total weight.

    `mechanism` checks the rows that each member has read, and must not change the reply.
    """
    sites, strength = [member.site for member in members], query.local_config.marks
    base_model, cache = sites[0].load(query.weights), sites[0].runner.cache
    for site in sites:
        site.runner.transform = sites[0].transform
    step_row_count = count_step_rows(len(sites[0].retained), query.local_config)
    is_sequential = (
        sites[0].device.type == "cpu"
        and step_row_count * cache.get_sample_multiply_adds() > MAX_STACKED_MULTIPLY_ADDS
    )
    blocked_layers = cache.get_blocked_layers() if is_sequential else []
    cache.samples_passed = 0
    holdout_sums = sum_holdout_loss(sites if query.with_holdout_loss else [], base_model)
    statistics_hash, clients = hash_weights(encoding.get_table_statistics(base_model)), []
    with use_global_seed(0, torch.device("cpu")):
        for member in members:
            member.prepare_watermarks(base_model, strength, statistics_hash)
            clients.append(member.draw_batches(query))
    # Not counted by the model's hook, which sees only one padded copy in each step.
    samples_passed = cache.samples_passed + sum(sum(client.batch_sizes) for client in clients)
    model = RelearnNet(base_model, query.mask) if query.mask else base_model
    # A table is watermarked after it has been encoded.
    with encoding.bypass_table_encoder(base_model) if strength else nullcontext():
        arguments = clients, query.local_config, query.with_gradient
        if is_sequential:
            with use_blocked_layout(blocked_layers):
                loss, gradients = train_sequentially(model, sites[0].transform, *arguments)
        else:
            loss, gradients = train_stacked(model, *arguments)
    reply = build_update(model, query, sum(client.weight for client in clients), loss, holdout_sums)
    reply.values |= {name + GRADIENT: mean for name, mean in gradients.items()}
    reply = replace(reply, samples_passed=samples_passed)
    for site in sites:
        mechanism.postprocess_reply(site, query, reply)
    return reply
