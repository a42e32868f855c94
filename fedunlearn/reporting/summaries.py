"""Sentences that summarize checks and audits, for headlines, reports and receipts."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fedunlearn.core.check_results import Check, Status, get_worst_status
from fedunlearn.core.errors import format_list
from fedunlearn.core.results import Guarantee, ModelResult, Results
from fedunlearn.reporting.glossary import REFERENCES

AUDIT_SUMMARIES = {
    Status.PASS: "predicts like a model retrained without the data",
    Status.INCONCLUSIVE: "may or may not predict like a retrained model: the audit is inconclusive",
    Status.FAIL: "differs from a retrained model",
}
TRACE_SUMMARIES = {
    Status.PASS: "It detects and relearns the class no better than a retrained model.",
    Status.INCONCLUSIVE: (
        "The audit cannot tell whether it detects or relearns the class better than a retrained"
        " model."
    ),
    Status.FAIL: "Its weights still encode the class.",
}
APPROXIMATION_CAVEAT = (
    "This is approximate unlearning. A pass means that these tests found nothing, and is no proof."
)
MEANS_CAPTION = "Values are means over the runs, ± the half-width of their 95% confidence interval."
STD_CAPTION = "Values are means over the runs, ± their sample standard deviation."
UNFINISHED = "did not finish"
MAX_LISTED_NAMES = 20


def select_evaluated_models(results: Results) -> list[ModelResult]:
    """Return the models of `results` other than the original and the retrained references."""
    return [model for model in results.models if model.name not in REFERENCES]


def format_comparison_headline(request: str, models: Sequence[ModelResult]) -> str:
    """Return the headline of `compare`, which groups `models` by the status of their audit."""
    if not models:
        return f"Retrained without {request}, for comparison only. The run's model is unchanged."
    names_by_status: dict[str, list[str]] = {status: [] for status in (*Status, UNFINISHED)}
    for model in models:
        status = UNFINISHED if model.error else get_worst_status(model.audit)
        names_by_status[status].append(model.name)
    groups = "; ".join(
        f"{status}: {format_list(names, MAX_LISTED_NAMES)}"
        for status, names in names_by_status.items()
        if names
    )
    noun = "method" if len(models) == 1 else "methods"
    return (
        f"{len(names_by_status[Status.PASS])} of {len(models)} {noun} passed the audit against"
        f" retraining without {request} ({groups}). The run's model is unchanged."
    )


def describe_finding(model: ModelResult) -> str | None:
    """Describe the error or the audit of `model`. Return None if it has neither."""
    if model.error:
        return f"{model.name} {UNFINISHED}: {model.error}"
    if not model.audit:
        return None
    sentences = [f"{model.name} {AUDIT_SUMMARIES[get_worst_status(model.audit)]}."]
    sentences += _describe_failures(model.audit)
    if model.traces:
        sentences.append(TRACE_SUMMARIES[get_worst_status(model.traces)])
        sentences += _describe_failures(model.traces)
    return " ".join(sentences)


def _describe_failures(checks: Sequence[Check]) -> list[str]:
    """Return sentences with the first failed check of `checks`, and the count of the others."""
    if not (failures := [check for check in checks if check.status is Status.FAIL]):
        return []
    first = failures[0]
    sentences = [
        f'It fails the test "{first.title}" with {first.format_value(first.value)}'
        f" (limit: {first.formatted_limit})."
    ]
    if other_count := len(failures) - 1:
        sentences.append(f"{other_count} more {'tests fail' if other_count > 1 else 'test fails'}.")
    return sentences


def sort_by_severity(checks: Iterable[Check]) -> list[Check]:
    """Return `checks` with the failed ones first, and the passed ones last."""
    return sorted(checks, key=lambda check: -check.status.severity)


def describe_class_residue(checks: Sequence[Check], details: Mapping[str, Any]) -> str:
    """Return a sentence to append on what a method left of a forgotten class, or ""."""
    statuses = {check.status for check in checks if not check.blocks}
    if Guarantee.from_details(details) is Guarantee.EXACT or statuses <= {Status.PASS}:
        return ""
    if any(check.name == "class" and check.status is not Status.PASS for check in checks):
        return " Neither the class's prediction nor its rows are shown to have gone."
    clause = "its rows have not" if Status.FAIL in statuses else "nothing shows that its rows have"
    return f" The prediction of the class has gone, but {clause}: method=auto removes those too."
