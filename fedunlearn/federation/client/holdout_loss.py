"""The sum of holdout losses that a client adds to its reply in a training round."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch
from torch import nn

from fedunlearn.core.metrics import ROW_LOSS
from fedunlearn.federation.client.site import Site
from fedunlearn.numerics.generators import use_global_seed
from fedunlearn.numerics.models.batching import Inputs, compute_row_metrics, select_rows


def sum_holdout_loss(sites: Sequence[Site], model: nn.Module) -> tuple[float, int]:
    """Return the sum of `model`'s losses on the retained holdout rows of `sites`, and their count.

    Rows have secret weights whose mean is 1. A site below `privacy.min_scored` ids adds nothing.
    """
    loss_sum, row_count = 0.0, 0
    scored_sites = [site for site in sites if len(site.holdout_weights[1])]
    for task, group in groupby(scored_sites, lambda site: site.task):
        site, *other_sites = members = list(group)
        indices, weights = zip(*(site.holdout_weights for site in members), strict=True)
        inputs: Inputs
        inputs, targets, sample_indices = site.inputs, site.targets, indices[0]
        with torch.no_grad(), use_global_seed(0, site.device):  # a data set may draw at random
            if other_sites:
                pairs = list(zip(members, indices, strict=True))
                inputs = torch.cat([select_rows(site.inputs, rows) for site, rows in pairs])
                targets = torch.cat([select_rows(site.targets, rows) for site, rows in pairs])
                sample_indices = torch.arange(len(inputs))
            table = compute_row_metrics(
                model, site.transform, task, inputs, targets, sample_indices
            )
        loss_sum += float(table[:, ROW_LOSS].numpy() @ np.concatenate(weights))
        row_count += len(sample_indices)
    return loss_sum, row_count
