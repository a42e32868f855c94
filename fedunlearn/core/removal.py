"""The evidence that a request's data has left the model, apart from the model's utility."""

from collections.abc import Sequence
from enum import StrEnum

from fedunlearn.core.check_results import Check, Status
from fedunlearn.core.requests import Request

FORGETTING_CHECKS = ("membership", "marks", "class", "probe")


class Removal(StrEnum):
    """How the removal of a request's data is supported."""

    EXACT = "exact"  # no weight, buffer or statistic was computed from the data
    TESTED = "tested"  # a forgetting check that could have failed has passed, and none failed
    BOUNDED = "bounded"  # only the ε of differential privacy limits what remains
    UNVERIFIED = "unverified"


def classify_removal(
    request: Request, checks: Sequence[Check], *, is_exact: bool, has_epsilon: bool
) -> Removal:
    """Return the evidence for `request`. Its classes and its rows each need a passed check."""
    if is_exact:
        return Removal.EXACT
    if any(check.status is Status.FAIL for check in checks if check.name in FORGETTING_CHECKS):
        return Removal.UNVERIFIED
    # Ledgers before format 4 have no check codes, so their watermark checks do not count.
    passed = {check.code or check.name for check in checks if check.status is Status.PASS}
    rows_tested = not request.names_rows or passed & {"membership", "marks.rows"}
    classes_tested = not request.classes or passed & {"class", "marks.class"}
    # No check can measure the old rows of a correction, which are in no file.
    if rows_tested and classes_tested and not request.corrections:
        return Removal.TESTED
    # ε bounds the influence of single rows, and not that of a whole client or class.
    if has_epsilon and not (request.clients or request.classes):
        return Removal.BOUNDED
    return Removal.UNVERIFIED
