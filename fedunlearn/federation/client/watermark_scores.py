"""A target client's two sums for the watermark check."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from fedunlearn.core.evaluation_statistics import WatermarkSums
from fedunlearn.core.seeds import derive_seed
from fedunlearn.federation.client.differencing import Scope
from fedunlearn.federation.client.partition import to_indices
from fedunlearn.federation.client.site import Site
from fedunlearn.numerics.attacks.linear_probe import LinearProbe, compute_logits_and_features
from fedunlearn.numerics.models.batching import select_rows
from fedunlearn.numerics.training import watermarks

MAX_SCORED_ROWS = 4096  # of one client: more would add time, and little evidence
NEGATIVE_ROW_COUNT = 128  # rows of other classes, against which a class's probe is fitted


def score_row_watermarks(site: Site, model: nn.Module, strength: float) -> WatermarkSums:
    """Sum the watermark scores of the forget rows outside the requested classes.

    Too few ids are padded to `privacy.min_scored` with retained rows under new keys, which add
    only noise. A set that nearly equals an earlier one gets `privacy.min_scored` such rows.
    """
    sample_indices = site.forget_part(of_classes=False)[:MAX_SCORED_ROWS]
    if not len(sample_indices):
        return WatermarkSums()
    protection, all_keys = site.protection, site.partition.watermark_keys
    keys, min_id_count = all_keys[sample_indices], protection.min_scored_count
    padding_count = min_id_count - protection.count_ids(sample_indices)
    mask = np.isin(np.arange(len(site.dataset)), sample_indices.numpy())
    if protection.audit.register_set(mask, Scope.WATERMARKS, min_id_count):
        padding_count = min_id_count
    if padding_count > 0:
        candidates, id_indices = site.retained.numpy(), protection.id_indices
        candidates = candidates[~np.isin(id_indices[candidates], id_indices[mask])]
        candidates = candidates[~pd.Index(id_indices[candidates]).duplicated()]  # one of each id
        if padding_count > len(candidates):
            return WatermarkSums()
        hashes, seed = all_keys.numpy()[candidates].view(np.uint64), derive_seed(0, keys.tolist())
        padding_keys, positions = watermarks.derive_watermark_keys(hashes, seed).topk(padding_count)
        sample_indices = torch.cat([sample_indices, torch.from_numpy(candidates)[positions]])
        keys = torch.cat([keys, padding_keys])

    def compute_losses(positions: Tensor, inputs: Tensor) -> Tensor:
        targets = select_rows(site.targets, sample_indices[positions]).to(site.device)
        return site.task.compute_losses(model(inputs), targets)

    losses = [
        site.runner.map_watermarked_batches(model, sample_indices, keys, signed, compute_losses)
        for signed in (strength, -strength)
    ]
    return WatermarkSums.from_losses(*losses)


def score_class_watermarks(site: Site, model: nn.Module, strength: float) -> WatermarkSums:
    """Sum the watermark scores of the requested classes' rows.

    Each class is scored by a new linear probe, since unlearning may have disabled its own logit.
    """
    query_context, partition = site.query_context, site.partition
    retained_order = partition.watermark_keys[site.retained].argsort()
    negative_indices = site.retained[retained_order[:NEGATIVE_ROW_COUNT]]
    losses = []
    for label in query_context.forget.classes:
        indices = to_indices(partition.forget_mask & (site.dataset.y == label))[:MAX_SCORED_ROWS]
        if site.protection.count_ids(indices) < max(2, site.protection.min_scored_count):
            continue
        logits, features = _compute_outputs(site, model, torch.cat([indices, negative_indices]), 0)
        is_retained_class = torch.ones(logits.shape[1], dtype=torch.bool)
        is_retained_class[query_context.forgotten.classes + query_context.forget.classes] = False
        positives, negatives = features.split([len(indices), len(negative_indices)])
        probe = LinearProbe.fit(logits[: len(indices)], positives, negatives, is_retained_class)
        class_losses = [
            probe.compute_losses(*_compute_outputs(site, model, indices, signed))
            for signed in (strength, -strength)
        ]
        losses.append(torch.stack(class_losses))
    return WatermarkSums.from_losses(*torch.cat(losses, 1)) if losses else WatermarkSums()


def _compute_outputs(
    site: Site, model: nn.Module, sample_indices: Tensor, strength: float
) -> tuple[Tensor, Tensor]:
    """Return the logits and the last features of `sample_indices`, watermarked at `strength`."""

    def process_batch(_: Tensor, inputs: Tensor) -> Tensor:
        return torch.cat(compute_logits_and_features(model, inputs), 1)

    keys = site.partition.watermark_keys[sample_indices]
    outputs = site.runner.map_watermarked_batches(
        model, sample_indices, keys, strength, process_batch
    )
    outputs = outputs.float().nan_to_num()
    class_count = site.query_context.model.classes if site.query_context.model else 0
    return outputs[:, :class_count], outputs[:, class_count:]
