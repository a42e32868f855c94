"""Evaluation of a model on the audit sets. Row scores are those of `ModelEvaluator.score_rows`."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from fedunlearn.commands.experiments.audit_sets import AuditSets
from fedunlearn.core.discrimination import MacroEstimate
from fedunlearn.core.errors import DivergenceError
from fedunlearn.core.metrics import LOG_LOSS, ROW_LOSS, ErrorSums, Metric
from fedunlearn.core.seeds import derive_seed
from fedunlearn.federation.server.training import build_local_config
from fedunlearn.numerics.attacks.linear_probe import compute_logits_and_features
from fedunlearn.numerics.attacks.membership import (
    Attack,
    compute_margins,
    convert_losses_to_margins,
)
from fedunlearn.numerics.generators import create_generator, use_global_seed
from fedunlearn.numerics.labeled_batch import LabeledBatch
from fedunlearn.numerics.models.batching import (
    choose_device,
    compute_outputs,
    compute_row_metrics,
    get_inference_batch_size,
    move_model_to_device,
    use_eval_mode,
)
from fedunlearn.numerics.models.weights import Weights, copy_model, load_weights
from fedunlearn.numerics.tasks.classification import CROSS_ENTROPY
from fedunlearn.numerics.tasks.row_statistics import RowStatistics, compute_row_statistics
from fedunlearn.numerics.training.local import train_on_batches
from fedunlearn.unlearning.methods.context import UnlearningContext

NO_PROBABILITIES = torch.zeros(0)  # for a task without classes
# The relearning probe: its steps, and its rows of each forgotten class.
PROBE_STEP_COUNT = PROBE_SAMPLE_COUNT = 10
PROBE_LR_FACTOR = 0.2  # at the full learning rate, even a retrained model learns the class


@dataclass(frozen=True)
class ForgetSetEvaluation:
    """A model's results on the forget rows, and on the rows with a backdoor's trigger."""

    probabilities: Tensor
    scores: Tensor
    margins: np.ndarray  # of the members, and then of the unseen rows
    backdoor: Tensor | None


@dataclass(frozen=True)
class ClassTraces:
    """The detection of each forgotten class by its output, and the scores after relearning."""

    detections: list[Attack]
    relearned_scores: Tensor


@dataclass(frozen=True)
class ModelEvaluation:
    """A model's per-row results on all audit sets."""

    forget_set: ForgetSetEvaluation
    retain_scores: Tensor
    test_scores: Tensor
    test_probabilities: Tensor
    withdrawing_probabilities: Tensor
    withdrawing_scores: Tensor
    discrimination: MacroEstimate | None  # on the retained test rows, as is `log_loss`
    log_loss: float | None
    traces: ClassTraces | None = None
    after_more_rounds: ForgetSetEvaluation | None = None  # on retained data


class ModelEvaluator:
    """Loads weights into one copy of the model, and evaluates them on the audit sets."""

    def __init__(self, job: UnlearningContext, audit_sets: AuditSets) -> None:
        federation, self.audit_sets, self.seed = job.federation, audit_sets, job.seed
        self.task, self.metric = federation.task, federation.task.metric
        self.forgotten_classes = (federation.forgotten | federation.request).classes
        self.model = copy_model(federation.model)
        self.local_config = build_local_config(federation.train)
        self.transform = move_model_to_device(
            self.model, audit_sets.test.x, choose_device(federation.query_context.device)
        )

    def evaluate_model(self, weights: Weights, include_traces: bool = True) -> ModelEvaluation:
        """Evaluate `weights` on every audit set. `include_traces` adds the class trace probes."""
        audit_sets, forget_set = self.audit_sets, self.evaluate_forget_set(weights)
        x = audit_sets.test.x
        targets = audit_sets.test.truth
        indices = torch.arange(len(audit_sets.test))
        statistics = compute_row_statistics(
            self.model, self.transform, self.task, x, targets, indices
        )
        test_metrics = self._compute_test_metrics(statistics)
        if not self.metric.uses_correct_counts or statistics.outputs is None:
            retain, withdrawing = map(
                self.score_rows, (audit_sets.retain, audit_sets.withdrawing_holdout)
            )
            return ModelEvaluation(
                forget_set,
                retain,
                statistics.table,
                NO_PROBABILITIES,
                NO_PROBABILITIES,
                withdrawing,
                *test_metrics,
            )
        test = statistics.outputs.nan_to_num()
        withdrawing = (
            self._compute_logits(audit_sets.withdrawing_holdout)
            if len(audit_sets.withdrawing_holdout)
            else test[:0]
        )
        evaluation = ModelEvaluation(
            forget_set,
            self.score_rows(audit_sets.retain),
            CROSS_ENTROPY.compute_correct_mask(test, audit_sets.test.y),
            test.softmax(1),
            withdrawing.softmax(1),
            CROSS_ENTROPY.compute_correct_mask(withdrawing, audit_sets.withdrawing_holdout.y),
            *test_metrics,
        )
        has_traces = include_traces and audit_sets.classes and audit_sets.forgotten_class_mask.any()
        return (
            replace(evaluation, traces=self._measure_class_traces(test))
            if has_traces
            else evaluation
        )

    def _compute_test_metrics(
        self, statistics: RowStatistics
    ) -> tuple[MacroEstimate | None, float | None]:
        """Return the discrimination and the log loss on the retained test rows."""
        is_retained = ~self.audit_sets.forgotten_class_mask.numpy()
        retained = statistics.select_rows(is_retained).exclude_classes(self.forgotten_classes)
        table = retained.compute_log_loss_table()
        discrimination = retained.estimate_discrimination(self.audit_sets.ids.test[is_retained])
        return discrimination, None if table is None else compute_score(table, LOG_LOSS)

    def evaluate_forget_set(self, weights: Weights) -> ForgetSetEvaluation:
        """Load `weights`, and evaluate them on the forget rows and their matched unseen rows."""
        audit_sets = self.audit_sets
        load_weights(self.model, weights)
        if not self.metric.uses_correct_counts:
            row_scores = self.score_rows(audit_sets.forget)
            losses = torch.cat(
                [row_scores[audit_sets.member_indices], self.score_rows(audit_sets.unseen)]
            )[:, ROW_LOSS]
            return ForgetSetEvaluation(
                NO_PROBABILITIES, row_scores, convert_losses_to_margins(losses), None
            )
        logits, margins = self._compute_logits(audit_sets.forget), np.zeros(0)
        if len(audit_sets.member_indices):
            members = audit_sets.forget.take(audit_sets.member_indices)
            compute_logits = (
                self._refit_head(audit_sets.refit) if audit_sets.refit else self._compute_logits
            )
            member_logits = (
                compute_logits(members) if audit_sets.refit else logits[audit_sets.member_indices]
            )
            margins = np.concatenate(
                [
                    compute_margins(member_logits, members.y),
                    compute_margins(compute_logits(audit_sets.unseen), members.y),
                ]
            )
        backdoor = self.score_rows(audit_sets.triggered) if audit_sets.triggered else None
        return ForgetSetEvaluation(
            logits.softmax(1),
            CROSS_ENTROPY.compute_correct_mask(logits, audit_sets.forget.y),
            margins,
            backdoor,
        )

    def compute_retained_score(self, weights: Weights) -> float:
        """Load `weights`, and return their score on the test rows of the retained classes."""
        load_weights(self.model, weights)
        return compute_score(
            self.score_rows(self.audit_sets.test)[~self.audit_sets.forgotten_class_mask],
            self.metric,
        )

    def _compute_logits(self, rows: LabeledBatch) -> Tensor:
        return compute_outputs(
            self.model, self.transform, rows.x, torch.arange(len(rows))
        ).nan_to_num()

    def _refit_head(self, refit_rows: LabeledBatch) -> Callable[[LabeledBatch], Tensor]:
        """Return a function for the model's logits with a new head, fitted on `refit_rows`."""

        @torch.no_grad()
        def compute_features(rows: LabeledBatch) -> np.ndarray:
            batch_size = get_inference_batch_size(self.model, self.transform.device, rows.x)
            with use_eval_mode(self.model):
                parts = [
                    compute_logits_and_features(self.model, self.transform(x))[1]
                    for x in rows.x.split(batch_size)
                ]
            return torch.cat(parts).cpu().float().nan_to_num().numpy()

        head = make_pipeline(StandardScaler(), LogisticRegression(alpha=10, max_iter=300))
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            head.fit(compute_features(refit_rows), refit_rows.y.numpy())

        def compute_logits(rows: LabeledBatch) -> Tensor:
            logits = torch.full((len(rows), int(refit_rows.y.max()) + 1), -1e4, dtype=torch.float64)
            probabilities = torch.from_numpy(head.predict_proba(compute_features(rows))).double()
            logits[:, head.classes_] = probabilities.clamp(min=1e-30).log()
            return logits

        return compute_logits

    def score_rows(self, rows: LabeledBatch) -> Tensor:
        """Return whether each row is predicted correctly, or else the task's per-row metrics."""
        if not self.metric.uses_correct_counts:
            indices = torch.arange(len(rows))
            return compute_row_metrics(
                self.model, self.transform, self.task, rows.x, rows.truth, indices
            )
        return CROSS_ENTROPY.compute_correct_mask(self._compute_logits(rows), rows.y)

    def _measure_class_traces(self, test_logits: Tensor) -> ClassTraces:
        audit_sets, labels = self.audit_sets, self.audit_sets.test.y
        log_probabilities = test_logits.double().log_softmax(1)
        detections = [
            Attack(
                (labels == label).numpy(), log_probabilities[:, label].numpy(), audit_sets.ids.test
            )
            for label in labels[audit_sets.forgotten_class_mask].unique().tolist()
        ]
        return ClassTraces(detections, self._run_relearning_probe())

    def _run_relearning_probe(self) -> Tensor:
        """Train briefly with a few rows of each forgotten class, and score its test rows."""
        audit_sets, generator = self.audit_sets, create_generator(self.seed, "probe")
        forget, retain = audit_sets.forget, audit_sets.retain
        example_indices = torch.cat(
            [(forget.y == label).nonzero()[:PROBE_SAMPLE_COUNT, 0] for label in audit_sets.classes]
        )
        combined = LabeledBatch.concatenate([retain, forget.take(example_indices)])
        x, y = combined.x, combined.y
        batch_size = max(self.local_config.batch_size - PROBE_SAMPLE_COUNT, PROBE_SAMPLE_COUNT)
        parts = torch.randint(len(retain), (PROBE_STEP_COUNT, batch_size), generator=generator)
        batches = (torch.cat([torch.arange(len(retain), len(y)), part]) for part in parts)
        class_rows = audit_sets.test.take(audit_sets.forgotten_class_mask)
        probe_config = replace(self.local_config, lr=self.local_config.lr * PROBE_LR_FACTOR)
        try:
            with use_global_seed(derive_seed(self.seed, "probe"), self.transform.device):
                train_on_batches(self.model, self.transform, x, y, batches, probe_config, self.task)
        except DivergenceError:
            return torch.zeros(len(class_rows), dtype=torch.bool)
        return self.score_rows(class_rows)


def compute_percentage(mask: Tensor) -> float:
    """Return the percentage of true values in `mask`."""
    return 100 * float(mask.double().mean())


def compute_score(row_scores: Tensor, metric: Metric) -> float:
    """Reduce the `row_scores` of `ModelEvaluator.score_rows` to `metric`."""
    if metric.uses_correct_counts:
        return compute_percentage(row_scores)
    return ErrorSums.from_row_metrics(row_scores, row_scores).compute_score(metric) or 0.0
