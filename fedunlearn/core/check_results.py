"""The result of a check: a measurement with a confidence interval, compared with its limits."""

import math
from collections.abc import Iterable
from enum import StrEnum
from typing import Annotated

from fedunlearn.core.config.fields import define_record, store_as
from fedunlearn.core.intervals import Interval

DEGRADATION_ADVICE = "Try more method.rounds, a weaker setting, or method=retrain."
NOT_MEASURED_NOTE = "There are too few rows to measure this."
INSIGNIFICANT_EXCESS_NOTE = "The estimate exceeds the limit, but not significantly."
WIDE_INTERVAL_NOTE = "The estimate is within the limit, but its confidence interval is too wide."
# These checks are never in points, though ledgers of earlier releases record no unit for them.
UNITS_BY_CHECK = {"marks": "", "class": "%", "probe": "%"}


class Status(StrEnum):
    """The outcome of a check, in order of increasing severity."""

    PASS = "pass"
    INCONCLUSIVE = "inconclusive"
    FAIL = "fail"

    @property
    def severity(self) -> int:
        """0 for a pass, up to 2 for a failure."""
        return list(Status).index(self)


@define_record
class Check:
    """Decisions use `name`, `code` and the numbers. `title` and `note` are for display only."""

    name: str
    code: str = ""  # `name`, or `name.variant`. It is empty in ledgers before format 4
    title: str
    status: Status
    value: float | None = None
    low: float | None = None  # the bounds of the confidence interval
    high: float | None = None
    lower_limit: Annotated[float | None, store_as("least")] = None
    upper_limit: Annotated[float | None, store_as("most")] = None
    note: str = ""
    blocks: bool = True  # whether its failure stops a commit
    unit: str = "points"  # follows a number, as in "2.0 points"

    @property
    def excess(self) -> float:
        """How far the estimate lies above the upper limit."""
        if self.value is None or self.upper_limit is None:
            return -math.inf
        return self.value - self.upper_limit

    @property
    def is_above_limit(self) -> bool:
        """Whether the whole interval lies above the upper limit."""
        if self.low is None or self.upper_limit is None:
            return False
        return self.low > self.upper_limit

    @property
    def is_below_limit(self) -> bool:
        """Whether the whole interval lies below the lower limit."""
        if self.high is None or self.lower_limit is None:
            return False
        return self.high < self.lower_limit

    @property
    def formatted_value(self) -> str:
        """The estimate with its unit and its confidence interval."""
        if self.value is None:
            return "not measured"
        estimate = self.format_value(self.value)
        if self.low is None:
            return estimate
        return f"{estimate} (confidence interval {self.low:z.1f} to {self.high:z.1f})"

    @property
    def formatted_limit(self) -> str:
        """The allowed range, such as "at most 3.0 points"."""
        if self.lower_limit is None:
            return f"at most {self.format_value(self.upper_limit)}"
        if self.upper_limit is None:
            return f"at least {self.format_value(self.lower_limit)}"
        return f"between {self.lower_limit:z.1f} and {self.format_value(self.upper_limit)}"

    def format_value(self, value: float | None) -> str:
        """Format `value` with this check's unit."""
        unit = UNITS_BY_CHECK.get(self.name, self.unit) if self.unit == "points" else self.unit
        unit = unit.replace("percent", "%")
        separator = " " if unit[:1].isalpha() else ""
        return f"{value:z.1f}{separator}{unit}"


def evaluate_threshold(
    code: str,
    title: str,
    interval: Interval | None,
    limits: tuple[float | None, float],
    resolution: float,
    above: str = "",
    below: str = "",
    unit: str = "points",
) -> Check:
    """Compare `interval` with the lower and upper `limits`.

    The check fails if the whole interval is past a limit, with the note `above` or `below`. It
    passes if the estimate is within the limits, and the interval at most `resolution` past them.
    """
    lower_limit, upper_limit = -math.inf if limits[0] is None else limits[0], limits[1]
    if interval is None:
        status, note = Status.INCONCLUSIVE, NOT_MEASURED_NOTE
    elif interval.low > upper_limit:
        status, note = Status.FAIL, above
    elif interval.high < lower_limit:
        status, note = Status.FAIL, below
    elif not lower_limit <= interval.value <= upper_limit:
        status, note = Status.INCONCLUSIVE, INSIGNIFICANT_EXCESS_NOTE
    elif interval.low < lower_limit - resolution or interval.high > upper_limit + resolution:
        status, note = Status.INCONCLUSIVE, WIDE_INTERVAL_NOTE
    else:
        status, note = Status.PASS, ""
    return Check(
        name=code.partition(".")[0],
        code=code,
        title=title,
        status=status,
        lower_limit=limits[0],
        upper_limit=upper_limit,
        note=note,
        unit=unit,
        **(interval._asdict() if interval else {}),
    )


def get_worst_status(checks: Iterable[Check]) -> Status:
    """Return the most severe status of `checks`, or inconclusive if there are none."""
    statuses = (check.status for check in checks)
    return max(statuses, key=lambda status: status.severity, default=Status.INCONCLUSIVE)


def get_blocking_failures(checks: Iterable[Check]) -> list[Check]:
    """Return the failed checks that stop a commit."""
    return [check for check in checks if check.status is Status.FAIL and check.blocks]
