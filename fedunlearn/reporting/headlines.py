"""The first sentences of a request's result, in the terminal, in Python and in the report."""

from pathlib import Path

from fedunlearn.core.check_results import get_blocking_failures
from fedunlearn.core.errors import format_list
from fedunlearn.core.quality import Quality
from fedunlearn.core.removal import Removal
from fedunlearn.core.results import ModelResult
from fedunlearn.reporting.summaries import describe_class_residue


def format_commit(description: str, result: ModelResult) -> str:
    """Return the headline of a committed request, with its removal and the model's quality."""
    if not description:
        return "Earlier requests had removed all of this. It is recorded, and the model unchanged."
    if not result.checks:
        return (
            f"Recorded the removal of {description}. The model never learnt from it, and is"
            " unchanged."
        )
    if result.removal is Removal.UNVERIFIED:
        headline = (
            f"Applied method={result.name} to {description}, but the checks do not show that the"
            " data has gone. For an exact removal, repeat the request with method=retrain."
        )
    else:
        headline = f"Unlearned {description} with method={result.name}."
    headline += describe_class_residue(result.checks, result.details)
    headline += f" Removal: {result.removal}. Quality: {result.quality}."
    if failed_names := _format_failed_checks(result):
        headline += f" Failed checks: {failed_names}. It was committed because of accept=true."
    elif result.removal is Removal.EXACT and result.quality is Quality.DEGRADED:
        headline += " The request is honoured, but the model scores worse than before."
    return headline


def format_refusal(description: str, result: ModelResult, candidate_path: Path) -> str:
    """Return the headline of a request whose result failed a blocking check."""
    return (
        f"Did not forget {description}: the result of method={result.name} failed its checks"
        f" ({_format_failed_checks(result)}). The model is unchanged, and the refused one is saved"
        f" as {candidate_path}."
    )


def _format_failed_checks(result: ModelResult) -> str:
    return format_list(check.name for check in get_blocking_failures(result.checks))
