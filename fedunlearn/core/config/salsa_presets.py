"""SALSA's schedules: ours for each kind of request, and the paper's Table 4."""

from dataclasses import replace
from typing import Annotated

from pydantic import Field

from fedunlearn.core.config.fields import Count, NonNegative, Positive, define_record, restrict_to

Probability = Annotated[float, Field(ge=0, le=1)]
Teacher = Annotated[str, restrict_to("original", "current")]


@define_record
class Schedule:
    epochs: Positive
    batch_size: Count
    lr: Positive
    alpha_min: Probability
    alpha_max: Probability
    slope: NonNegative  # the paper's m, in the anchor's strength m (L − l + 1) + c for layer l of L
    shift: NonNegative  # the paper's c
    gamma: NonNegative
    teacher: Teacher = "original"  # the model whose prediction is redistributed
    least_steps: Count = 1  # few inputs get more epochs: Adam's first steps are coarse
    # Stopping rules that need no labels, and are not in the paper.
    stop_share: Probability = 0.0  # stop once under this fraction of inputs keep their class
    most_drift: Positive = 1.0  # stop once the weights have moved by this fraction of their norm
    fit_length: bool = False  # scale the change until almost no input keeps its class


def _build_schedule(*values: float) -> Schedule:
    names = ("epochs", "batch_size", "lr", "alpha_min", "alpha_max", "slope", "shift", "gamma")
    return Schedule(**dict(zip(names, values, strict=True)))  # type: ignore[arg-type]


PAPER = {
    "cifar10_class": _build_schedule(10, 512, 2e-4, 0.1, 0.9, 0.1, 1, 0.4),
    "cifar10_samples": _build_schedule(1, 512, 1e-5, 0.1, 0.3, 0.01, 0.1, 0.2),
    "svhn_class": _build_schedule(10, 512, 2e-4, 0.1, 0.9, 0.1, 1, 0.4),
    "svhn_samples": _build_schedule(1, 512, 1e-5, 0.1, 0.3, 0.01, 0.1, 0.2),
    "tiny_imagenet_class": _build_schedule(10, 32, 1e-3, 1 - 1e-6, 1, 4e-3, 1e-2, 3e-2),
    "tiny_imagenet_samples": _build_schedule(1, 32, 9e-4, 0.3, 0.6, 5e-4, 5e-3, 1e-2),
    "blobs_subclass": _build_schedule(50, 64, 2e-4, 0.3, 1, 0.09, 0.05, 0.04),
    "blobs_samples": _build_schedule(20, 64, 2e-6, 0.01, 0.05, 0.01, 0.05, 0.01),
    "moons_class": _build_schedule(20, 64, 2e-4, 0.3, 1, 0.07, 0.01, 0),
    "moons_samples": _build_schedule(20, 64, 2e-6, 0.01, 0.05, 0.01, 0.05, 0.01),
    "vggface2_class": _build_schedule(10, 16, 1e-3, 1 - 1e-8, 1, 1e-5, 1e-4, 1e-2),
}
_CLASS_SCHEDULE = replace(
    _build_schedule(2, 32, 4e-4, 0.5, 1, 0.3, 0.01, 0),
    least_steps=20,
    stop_share=0.01,
    most_drift=0.25,
    fit_length=True,
)
PRESETS = {
    "class": _CLASS_SCHEDULE,
    "subclass": replace(_CLASS_SCHEDULE, epochs=20),
    "samples": replace(_build_schedule(1, 64, 1e-5, 0.01, 0.05, 0.01, 0.05, 0.01), most_drift=0.01),
    **PAPER,
}
