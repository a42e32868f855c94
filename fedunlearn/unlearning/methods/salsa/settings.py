"""The settings of `method=salsa`."""

from dataclasses import fields, replace
from typing import Annotated

from fedunlearn.core.config.fields import Count, NonNegative, Positive, define_record, restrict_to
from fedunlearn.core.config.salsa_presets import PRESETS, Probability, Schedule, Teacher


@define_record
class SalsaSettings:
    """A setting that is None takes its value from the preset."""

    preset: Annotated[str, restrict_to("auto", *PRESETS)] = "auto"
    epochs: Positive | None = None
    batch_size: Count | None = None
    lr: Positive | None = None
    alpha_min: Probability | None = None
    alpha_max: Probability | None = None
    slope: NonNegative | None = None
    shift: NonNegative | None = None
    gamma: NonNegative | None = None
    teacher: Teacher | None = None
    least_steps: Count | None = None
    stop_share: Probability | None = None
    most_drift: Positive | None = None
    fit_length: bool | None = None

    def build_schedule(self, default_preset: str) -> Schedule:
        """Apply the explicit settings to the preset. `preset=auto` selects `default_preset`."""
        values = {setting.name: getattr(self, setting.name) for setting in fields(Schedule)}
        preset = PRESETS[default_preset if self.preset == "auto" else self.preset]
        return replace(preset, **{key: value for key, value in values.items() if value is not None})
