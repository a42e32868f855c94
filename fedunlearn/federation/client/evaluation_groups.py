"""The groups of rows that a client scores. A group below `privacy.min_scored` ids is empty."""

from typing import NamedTuple

import numpy as np

from fedunlearn.federation.client.site import Site
from fedunlearn.messages import Evaluate
from fedunlearn.numerics.tasks.registry import get_task_class


class EvaluationGroups(NamedTuple):
    """A boolean mask for each group. The groups may overlap."""

    holdout: np.ndarray  # retained held-out rows
    holdout_by_class: np.ndarray  # those of them that may be counted by class
    training: np.ndarray  # retained training rows, of the query's `training_classes`
    withdrawing: np.ndarray  # a withdrawing client's held-out rows
    in_class: np.ndarray  # rows of the requested classes
    members: np.ndarray  # other forget rows
    non_members: np.ndarray  # the same client's unseen rows: another's may be easier or harder

    @property
    def union(self) -> np.ndarray:
        """Return the mask of the rows in any group."""
        return np.any(self, axis=0)

    def select_rows(self, mask: np.ndarray) -> EvaluationGroups:
        """Return the groups' masks over the rows in `mask` only."""
        return EvaluationGroups(*(group[mask] for group in self))


def select_evaluation_groups(site: Site, query: Evaluate) -> EvaluationGroups:
    """Select each group's rows. The audit sees the groups in order of their importance."""
    partition, protection, request = site.partition, site.protection, site.query_context.forget
    holdout = protection.select_scored_rows(partition.retained_holdout_mask)
    if query.retained_only:
        empty = np.zeros_like(holdout)
        return EvaluationGroups(holdout, holdout if protection.on_server else empty, *[empty] * 5)
    in_class = partition.present_mask & np.isin(site.dataset.y, request.classes)
    unseen = partition.unseen_mask & ~in_class
    withdrawing = protection.select_scored_rows(unseen & request.everything)
    members, non_members = _match_labels(site, partition.forget_mask & ~in_class, unseen)
    in_class = protection.select_scored_rows(in_class)
    training = _select_training_rows(site, query.training_classes)
    return EvaluationGroups(holdout, holdout, training, withdrawing, in_class, members, non_members)


def _select_training_rows(site: Site, classes: list[int]) -> np.ndarray:
    """Select the retained rows of `classes`, whose counts the server can compare with metadata."""
    mask = site.partition.retained_mask
    if not classes or not (weights := site.protection.get_row_weights(mask)).any():
        return np.zeros_like(mask)
    is_weighted = bool((weights[mask] != 1).any())
    # The other tasks use all rows: a label's AUROC also needs the rows that lack it.
    if get_task_class(site.query_context.task.name).is_classifier:
        mask = mask & np.isin(site.dataset.y, classes)
    return site.protection.select_scored_rows(mask, always_drop=is_weighted)


def _match_labels(
    site: Site, members: np.ndarray, unseen: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Select forget rows and unseen rows with the same labels. Both are empty, or neither is."""
    protection, labels = site.protection, site.dataset.y
    if protection.count_ids(members) < protection.min_scored_count:
        return np.zeros_like(members), np.zeros_like(members)
    non_members = protection.select_scored_rows(unseen & np.isin(labels, labels[members]))
    members = protection.select_scored_rows(members & np.isin(labels, labels[non_members]))
    return members, non_members & members.any()
