"""The sums from which the server's checks are computed."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from fedunlearn.core.check_results import Status
from fedunlearn.core.degradation import evaluate_degradation
from fedunlearn.core.discrimination import DiscriminationSums, MacroEstimate
from fedunlearn.core.evaluation_statistics import (
    ClassCounts,
    ClientCheckCounts,
    EvaluationStatistics,
)
from fedunlearn.core.intervals import PairSums, count_ids, sum_by_id
from fedunlearn.core.metrics import ROW_LOSS, SIZE, ErrorSums, Metric
from fedunlearn.federation.client.evaluation_groups import (
    EvaluationGroups,
    select_evaluation_groups,
)
from fedunlearn.federation.client.partition import to_indices
from fedunlearn.federation.client.site import Site
from fedunlearn.federation.client.watermark_scores import (
    score_class_watermarks,
    score_row_watermarks,
)
from fedunlearn.messages import Evaluate, EvaluationReply
from fedunlearn.numerics.attacks.membership_gap import compute_accuracy_gap, compute_rank_gap
from fedunlearn.numerics.tasks.row_statistics import RowStatistics, compute_row_statistics


def handle_evaluate(site: Site, query: Evaluate) -> EvaluationReply:
    """Return the evaluation statistics of each of `query.models`."""
    groups = select_evaluation_groups(site, query)
    scorer, statistics_by_model = Scorer(site, query, groups), []
    strength = 0.0 if query.retained_only else query.watermark_strength
    for weights in query.models:
        model = site.load(weights)
        statistics = scorer.score_model(model) if groups.union.any() else EvaluationStatistics()
        client_checks = _run_client_checks(statistics, query, site.task.metric)
        statistics = replace(statistics, client_checks=client_checks)
        if strength:
            statistics = replace(
                statistics,
                row_watermarks=score_row_watermarks(site, model, strength),
                class_watermarks=score_class_watermarks(site, model, strength),
            )
        statistics_by_model.append(statistics)
    return EvaluationReply(statistics=statistics_by_model)


class PairedRows(NamedTuple):
    """The statistics of the baseline and of a later model, on the same rows."""

    before: RowStatistics
    after: RowStatistics
    labels: np.ndarray
    id_indices: np.ndarray

    def select_rows(self, mask: np.ndarray) -> PairedRows:
        """Return the rows in the boolean `mask`."""
        before, after = self.before.select_rows(mask), self.after.select_rows(mask)
        return PairedRows(before, after, self.labels[mask], self.id_indices[mask])

    @property
    def changes(self) -> np.ndarray:
        """Return 1 for each newly incorrect row, −1 for a newly correct one, and otherwise 0."""
        return self.before.is_correct.astype(int) - self.after.is_correct

    def sum_errors(self) -> ErrorSums:
        """Sum the errors behind the task's metric."""
        return ErrorSums.from_row_metrics(self.before.table, self.after.table, self.id_indices)

    def sum_log_losses(self) -> ErrorSums:
        """Sum the log losses. The sums are 0 in a task without probabilities."""
        before, after = self.before.compute_log_loss_table(), self.after.compute_log_loss_table()
        if before is None or after is None:
            return ErrorSums()
        return ErrorSums.from_row_metrics(before, after, self.id_indices)


class Scorer:
    """Sums the task's per-row statistics over `groups`. The first model is the baseline."""

    def __init__(self, site: Site, query: Evaluate, groups: EvaluationGroups) -> None:
        self.site = site
        self.query = query
        self.groups = groups.select_rows(groups.union)
        self.sample_indices = to_indices(groups.union)
        self.labels = site.dataset.y[groups.union]
        self.id_indices = site.protection.id_indices[groups.union]
        self.min_id_count = site.protection.min_scored_count
        self.uses_correct_counts = site.task.metric.uses_correct_counts
        self.baseline: RowStatistics | None = None
        self.baseline_estimates: dict[str, MacroEstimate | None] = {}  # by group

    def score_model(self, model: nn.Module) -> EvaluationStatistics:
        """Score `model`, and sum its results and the baseline's over each group of rows."""
        site, groups = self.site, self.groups
        statistics = compute_row_statistics(
            model, site.transform, site.task, site.inputs, site.targets, self.sample_indices
        )
        # Predictions of a forgotten class would lower the baseline, and hide a degradation.
        forgotten_classes = site.query_context.forgotten.classes + site.query_context.forget.classes
        restricted = statistics.exclude_classes(forgotten_classes)
        self.baseline = self.baseline or restricted
        rows = PairedRows(self.baseline, statistics, self.labels, self.id_indices)
        holdout, training = (
            rows._replace(after=restricted).select_rows(mask)
            for mask in (groups.holdout_by_class, groups.training)
        )
        return EvaluationStatistics(
            holdout_count=int(groups.holdout.sum()),
            withdrawing_sample_count=int(groups.withdrawing.sum()),
            log_losses=holdout.sum_log_losses(),
            discrimination=self._sum_discrimination(holdout, "holdout"),
            training_discrimination=self._sum_discrimination(training, "training"),
            holdout_by_class=self._count_by_class(rows.select_rows(groups.holdout_by_class)),
            training_by_class=self._count_by_class(rows.select_rows(groups.training)),
            **(self._count_correct(rows) if self.uses_correct_counts else self._sum_errors(rows)),
            **self._sum_membership_gap(rows),
        )

    def _count_correct(self, rows: PairedRows) -> dict[str, Any]:
        """Return the fields of a task whose rows are correct or incorrect."""
        groups, changes, is_correct = self.groups, rows.changes, rows.after.is_correct
        tolerances = np.asarray(self.query.recall_tolerances)

        def sum_pairs(values: np.ndarray, mask: np.ndarray) -> PairSums:
            return PairSums.from_rows(values[mask], rows.id_indices[mask])

        fields = {
            "class_sample_count": int(groups.in_class.sum()),
            "class_correct_count": int(is_correct[groups.in_class].sum()),
            "class_correct_pairs": sum_pairs(is_correct, groups.in_class),
            "training_change_pairs": sum_pairs(changes, groups.training),
        }
        for prefix, mask in (("", groups.holdout), ("withdrawing_", groups.withdrawing)):
            row_tolerances = tolerances[rows.labels[mask & rows.before.is_correct]]
            fields |= {
                f"{prefix}correct_count": int(is_correct[mask].sum()),
                f"{prefix}newly_correct_count": int((changes[mask] < 0).sum()),
                f"{prefix}newly_incorrect_count": int((changes[mask] > 0).sum()),
                f"{prefix}tolerated_count": row_tolerances.sum(),
                f"{prefix}correct_pairs": sum_pairs(is_correct, mask),
                f"{prefix}change_pairs": sum_pairs(changes, mask),
            }
        return fields

    def _sum_errors(self, rows: PairedRows) -> dict[str, Any]:
        """Return the fields of a task whose rows have graded errors."""
        groups = self.groups
        return {
            "tolerated_count": groups.holdout.sum() * self.query.forget_fraction,
            "errors": self._sum_group_errors(rows.select_rows(groups.holdout)),
            "training_errors": self._sum_group_errors(rows.select_rows(groups.training)),
            "withdrawing_errors": self._sum_group_errors(rows.select_rows(groups.withdrawing)),
            "forget_errors": self._sum_group_errors(rows.select_rows(groups.members)),
        }

    def _sum_group_errors(self, rows: PairedRows) -> ErrorSums:
        """Sum the errors, unless too few ids contribute, or one id is in every pair of rows."""
        sizes = sum_by_id(rows.after.table[:, SIZE].numpy(), rows.id_indices)
        if np.count_nonzero(sizes) < self.min_id_count:
            return ErrorSums()
        is_one_score = self.site.task.metric.is_pairwise and 2 * sizes.max() >= sizes.sum()
        return ErrorSums() if is_one_score else rows.sum_errors()

    def _sum_discrimination(self, rows: PairedRows, group_name: str) -> DiscriminationSums:
        after = rows.after.estimate_discrimination(rows.id_indices, self.min_id_count)
        before = self.baseline_estimates.setdefault(group_name, after)
        tolerances = np.asarray(self.query.recall_tolerances) if self.uses_correct_counts else None
        return DiscriminationSums.from_estimates(before, after, rows.id_indices, tolerances)

    def _sum_membership_gap(self, rows: PairedRows) -> dict[str, Any]:
        if not self.groups.members.any():
            return {}
        mask = self.groups.members | self.groups.non_members
        rows, is_member = rows.select_rows(mask), self.groups.members[mask]
        if self.uses_correct_counts:
            gap = compute_accuracy_gap(
                rows.after.is_correct, rows.labels, is_member, rows.id_indices
            )
        else:
            gap = compute_rank_gap(
                rows.after.table[:, ROW_LOSS].numpy(), is_member, rows.id_indices
            )
        return {
            "matched_count": int(is_member.sum()),
            "forget_correct_count": gap.member_total,
            "expected_correct_count": gap.expected_total,
            "gap_variance": gap.variance,
        }

    def _count_by_class(self, rows: PairedRows) -> ClassCounts:
        """Count over the rows of each class that has at least `min_id_count` ids."""
        before, after = rows.before.decide_classes(), rows.after.decide_classes()
        if before is None or after is None:
            return ClassCounts()
        (has_class, was_predicted), (_, is_predicted) = before, after
        was_correct, is_correct = has_class & was_predicted, has_class & is_predicted
        id_counts = np.array([count_ids(rows.id_indices[column]) for column in has_class.T])
        is_small = id_counts < self.min_id_count
        # The total minus the listed classes gives the merged ones, which need the minimum too.
        merged_id_count = count_ids(rows.id_indices[has_class[:, is_small].any(1)])
        if self.uses_correct_counts and 0 < merged_id_count < self.min_id_count:
            is_small[np.where(is_small, np.inf, id_counts).argmin()] = True
        has_class, was_correct, is_correct = (
            np.column_stack([mask & ~is_small, mask[:, is_small].any(1) & self.uses_correct_counts])
            for mask in (has_class, was_correct, is_correct)
        )
        changes = was_correct.astype(np.int8) - is_correct
        counts = ClassCounts(
            sample_counts=has_class.sum(0).tolist(),
            correct_counts=is_correct.sum(0).tolist(),
            newly_correct_counts=(changes < 0).sum(0).tolist(),
            newly_incorrect_counts=(changes > 0).sum(0).tolist(),
            predicted_counts=[*is_predicted.sum(0).tolist(), 0] if self.uses_correct_counts else [],
        )
        if count_ids(rows.id_indices) < len(rows.id_indices):
            for column, mask in zip(changes.T, has_class.T, strict=True):
                counts.append_pairs(PairSums.from_rows(column[mask], rows.id_indices[mask]))
        return counts


def _run_client_checks(
    statistics: EvaluationStatistics, query: Evaluate, metric: Metric
) -> ClientCheckCounts:
    """Check this client's degradation against `query.client_limit`, at each z-score."""
    if not (statistics.holdout_count and query.client_z_scores):
        return ClientCheckCounts(passed_counts=[0] * len(query.client_z_scores))
    limit = query.client_limit
    statuses = [
        evaluate_degradation("", "", statistics, limit, limit, z_score, metric).status
        for z_score in query.client_z_scores
    ]
    return ClientCheckCounts(
        client_count=1,
        failed_count=int(statuses[0] is Status.FAIL),
        passed_counts=[int(status is Status.PASS) for status in statuses],
    )
