"""The settings of `method=reset`."""

from typing import Annotated

from fedunlearn.core.config.fields import Natural, PositiveFraction, define_record, restrict_to

ESTIMATORS = ("importance", "probe", "exact", "hutchinson")


@define_record
class ResetSettings:
    """The settings that the method and the Flower strategy share."""

    alpha: PositiveFraction = 0.3
    rounds: Natural = 1
    select: Annotated[str, restrict_to("count", "mass")] = "count"
    reset_to: Annotated[str, restrict_to("initial", "zero")] = "initial"
    estimator: Annotated[str, restrict_to(*ESTIMATORS)] = "importance"
