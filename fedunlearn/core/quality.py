"""Whether a model is still good after a request, apart from whether the data has left it."""

from collections.abc import Sequence
from enum import StrEnum

from fedunlearn.core.check_results import Check, Status
from fedunlearn.core.removal import FORGETTING_CHECKS


class Quality(StrEnum):
    """The new model's utility on the retained data, relative to the original's."""

    PRESERVED = "preserved"  # the overall utility check passed, and no check shows a degradation
    UNCONFIRMED = "unconfirmed"  # no check shows a degradation, but one cannot be ruled out
    DEGRADED = "degraded"  # a utility check is significantly above 0, and past its limit


def classify_quality(checks: Sequence[Check]) -> Quality | None:
    """Return the quality that the utility checks among `checks` show, or None without any."""
    by_name = {check.name: check for check in checks if check.name not in FORGETTING_CHECKS}
    if "utility" not in by_name:
        return None
    if any(map(shows_degradation, by_name.values())):
        return Quality.DEGRADED
    # Accuracy can stay the same while a model stops separating a rare outcome.
    discrimination = by_name.get("discrimination")
    if by_name["utility"].status is Status.PASS and not (
        discrimination and discrimination.excess > 0
    ):
        return Quality.PRESERVED
    return Quality.UNCONFIRMED


def shows_degradation(check: Check) -> bool:
    """Return whether a utility check shows a degradation, even if it does not stop a commit."""
    if check.status is Status.FAIL:
        return True
    if check.name == "leaver":  # the withdrawing clients' population is not retained data
        return False
    return check.is_below_limit or (check.excess > 0 and (check.low or 0) > 0)
