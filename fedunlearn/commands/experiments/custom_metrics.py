"""`audit.metrics` and `audit.attacks`: a user's functions, applied to each compared model."""

import inspect
import math
from annotationlib import Format
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import chain, count
from typing import Any

import torch
from torch import Tensor, nn

from fedunlearn.commands.context import Context
from fedunlearn.commands.experiments.audit_sets import AuditSets
from fedunlearn.commands.experiments.comparison import Z_SCORE, compute_roc_curve
from fedunlearn.core.config.command_settings import AuditConfig
from fedunlearn.core.config.user_functions import load_user_function
from fedunlearn.core.errors import InputError
from fedunlearn.core.progress import log
from fedunlearn.core.results import ORIGINAL, RETRAINED, ModelResult
from fedunlearn.core.seeds import derive_seed
from fedunlearn.numerics.attacks.membership import MIN_ID_COUNT, Attack
from fedunlearn.numerics.generators import use_global_seed
from fedunlearn.numerics.labeled_batch import LabeledBatch
from fedunlearn.numerics.models import adapter, packing
from fedunlearn.numerics.models.batching import BatchTransform, compute_outputs
from fedunlearn.numerics.models.weights import Weights, copy_model, load_weights
from fedunlearn.reporting.glossary import METRICS
from fedunlearn.reporting.table import NON_METRIC_COLUMNS
from fedunlearn.unlearning.checked_result import CheckedResult
from fedunlearn.unlearning.methods.context import UnlearningContext

METRIC_ARGUMENTS, ATTACK_ARGUMENTS = ("model", "data"), ("model", "rows", "data")
ATTACK_DEFINITION = "Your attack's AUC at telling forget rows from unseen ones. 0.5 is chance."


class AuditData:
    """The data and models for a custom metric. Each access returns a copy, which it may modify."""

    def __init__(
        self, audit_sets: AuditSets, model: nn.Module, weights: Mapping[str, Weights]
    ) -> None:
        self._audit_sets, self._model, self._weights = audit_sets, model, weights

    @property
    def forget(self) -> LabeledBatch:
        """The forget rows."""
        return deepcopy(self._audit_sets.forget)

    @property
    def retain(self) -> LabeledBatch:
        """A sample of the retained training rows."""
        return deepcopy(self._audit_sets.retain)

    @property
    def test(self) -> LabeledBatch:
        """The test rows."""
        return deepcopy(self._audit_sets.test)

    @property
    def original(self) -> nn.Module:
        """The model before the request."""
        return self.model(ORIGINAL)

    @property
    def retrained(self) -> nn.Module:
        """The model retrained without the forget data."""
        return self.model(RETRAINED)

    def model(self, name: str) -> nn.Module:
        """Return the compared model `name`, on the CPU and in eval mode."""
        model = copy_model(self._model).cpu()
        load_weights(model, self._weights[name])
        adapter.set_adapter_enabled(model, enabled=False)
        return model.eval()

    @staticmethod
    def predict(model: nn.Module, rows: LabeledBatch) -> Tensor:
        """Return the model's outputs, computed in batches and without gradients."""
        with adapter.toggle_adapter(model, enabled=True):
            return compute_outputs(model, BatchTransform.for_model(model, rows.x), rows.x)

    def inputs(self, rows: LabeledBatch) -> dict[str, Tensor]:
        """Return each input of `rows` by keyword or position, for several inputs or sequences."""
        floats = next(self._model.parameters()).dtype
        return packing.unpack_inputs(adapter.get_input_fields(self._model), rows.x, floats)


@dataclass(frozen=True)
class CustomMetric:
    """A function from `audit.metrics` or `audit.attacks`."""

    name: str
    function: Callable[..., Any]
    is_attack: bool

    @property
    def definition(self) -> str:
        """The first line of the function's docstring. A partial has none."""
        text = self.function.__doc__ if inspect.isfunction(self.function) else None
        return (text or "").strip().partition("\n")[0]


def load_custom_metrics(config: AuditConfig) -> list[CustomMetric]:
    """Load and validate the custom metrics and attacks, and give each an unused name."""
    custom_metrics, used_names = [], {*METRICS, *NON_METRIC_COLUMNS}
    for setting, arguments in (("metrics", METRIC_ARGUMENTS), ("attacks", ATTACK_ARGUMENTS)):
        for target in getattr(config, setting):
            function = load_user_function(target) if isinstance(target, str) else target
            inner_function = getattr(
                function, "func", function
            )  # a partial has its function's name
            stem = getattr(inner_function, "__name__", type(inner_function).__name__).strip("<>")
            try:
                inspect.signature(function, annotation_format=Format.FORWARDREF).bind(*arguments)
            except (TypeError, ValueError) as error:
                raise InputError(
                    f"audit.{setting}: {stem} must take ({', '.join(arguments)}): {error}.",
                    code="invalid-metric-signature",
                ) from None
            candidate_names = chain([stem], (f"{stem}_{number}" for number in count(2)))
            suffix = "_auc" if setting == "attacks" else ""
            name = next(name for name in candidate_names if name + suffix not in used_names)
            used_names.add(name + suffix)
            custom_metrics.append(CustomMetric(name, function, setting == "attacks"))
    return custom_metrics


def add_custom_metrics(
    context: Context, job: UnlearningContext, audit_sets: AuditSets, rows: Sequence[CheckedResult]
) -> None:
    """Add each custom metric to `rows`. A function that raises leaves a note and an empty cell."""
    weights = {row.result.name: row.method_result.weights for row in rows}
    data = AuditData(audit_sets, job.federation.model, weights)
    for custom_metric in load_custom_metrics(context.config.audit):
        if custom_metric.is_attack and len(audit_sets.member_indices) < MIN_ID_COUNT:
            context.notes.add(
                f"The attack {custom_metric.name} did not run: it needs {MIN_ID_COUNT} forget rows,"
                " and as many unseen rows with the same labels."
            )
            continue
        with context.progress.stage(f"Measuring {custom_metric.name}", len(rows)) as advance:
            for row in rows:
                try:
                    # Every model gets the same random numbers, so that only the models differ.
                    with use_global_seed(derive_seed(job.seed, "own metrics"), torch.device("cpu")):
                        if custom_metric.is_attack:
                            _run_attack(custom_metric, data, audit_sets, row.result)
                        else:
                            _run_metric(custom_metric, data, row.result)
                except Exception as error:  # the user's function may raise anything
                    log.exception("%s failed on %s", custom_metric.name, row.result.name)
                    context.notes.add(
                        f"{custom_metric.name} failed, so its metrics are missing:"
                        f" {type(error).__name__}: {error}. run.log has the traceback."
                    )
                advance()


def _run_metric(custom_metric: CustomMetric, data: AuditData, result: ModelResult) -> None:
    output = custom_metric.function(data.model(result.name), data)
    if isinstance(output, Mapping):
        values = {
            f"{custom_metric.name}.{key}": _to_finite_float(value) for key, value in output.items()
        }
    else:
        values = {custom_metric.name: _to_finite_float(output)}
    result.metrics |= values
    result.own_metrics |= dict.fromkeys(values, custom_metric.definition or "A custom metric.")


def _to_finite_float(value: Any) -> float | None:
    if value is None:
        return None
    try:
        number = float(value.detach() if isinstance(value, Tensor) else value)
    except TypeError, ValueError, RuntimeError:
        type_name = type(value).__name__
        raise TypeError(
            f"it must return one number or a dict of them, not this {type_name}"
        ) from None
    if not math.isfinite(number):
        raise ValueError(f"it returned {number}")
    return number


def _run_attack(
    custom_metric: CustomMetric, data: AuditData, audit_sets: AuditSets, result: ModelResult
) -> None:
    members, unseen = audit_sets.forget.take(audit_sets.member_indices), audit_sets.unseen
    rows = LabeledBatch.concatenate([members, unseen])
    order = torch.randperm(len(rows))  # so that a row's index does not reveal its membership
    output = custom_metric.function(data.model(result.name), rows.take(order), data)
    scores = torch.as_tensor(output).detach().cpu().double()
    if scores.shape != (len(rows),) or not scores.isfinite().all():
        raise ValueError(f"it must return one finite score for each of its {len(rows)} rows")
    attack, key = (
        Attack((order < len(members)).numpy(), scores.numpy()),
        f"{custom_metric.name}_auc",
    )
    result.metrics[key] = attack.compute_auc(Z_SCORE).value / 100
    result.own_metrics[key] = f"{custom_metric.definition} {ATTACK_DEFINITION}".strip()
    result.curves = result.curves | {f"roc_{custom_metric.name}": compute_roc_curve(attack)}
