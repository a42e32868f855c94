"""The results of a command, as `metrics.json` and `Result.details` present them."""

from collections.abc import Mapping, Sequence
from dataclasses import field
from enum import StrEnum
from typing import Annotated, Any

from fedunlearn.core.check_results import Check
from fedunlearn.core.config.fields import define_record, store_as
from fedunlearn.core.quality import Quality
from fedunlearn.core.removal import Removal

ORIGINAL, RETRAINED, SECOND_RETRAINED = "original", "retrained", "retrained, other seed"
TRAINING_LOSS, HOLDOUT_LOSS = "loss", "holdout_loss"  # keys of `ModelResult.curves`
UNKNOWN_LOSS = 0.0  # of a round under differential privacy, or one that a retraining superseded


class Guarantee(StrEnum):
    """What a method guarantees of its result. It is stored as the key `retrained` in `details`."""

    EXACT = "exact"  # no weight, buffer or statistic was computed from the forgotten rows
    APPROXIMATE = "approximate"

    @classmethod
    def from_details(cls, details: Mapping[str, Any]) -> Guarantee:
        """Read the guarantee from the `details` of a ledger entry or a model's result."""
        return cls.EXACT if details.get("retrained") else cls.APPROXIMATE

    def write_details(self, details: Mapping[str, Any]) -> dict[str, Any]:
        """Return a copy of `details` that stores this guarantee, and no other."""
        other_values = {key: value for key, value in details.items() if key != "retrained"}
        return {"retrained": True} | other_values if self is Guarantee.EXACT else other_values


@define_record
class Cost:
    """The time, computation and communication that a command used."""

    seconds: float = 0.0
    samples: int = 0  # rows that went through a model, in either direction
    rounds: int = 0
    round_trips: int = 0
    bytes: int = 0


@define_record
class RoundRecord:
    """One training round, with the reason for each client that it excluded."""

    number: int
    loss: float
    excluded_clients: Annotated[dict[str, str], store_as("left_out")] = field(default_factory=dict)
    masked: bool = False
    holdout_loss: float | None = None  # of the global model from which the round started


def build_loss_curves(records: Sequence[RoundRecord]) -> dict[str, list[tuple[float, float]]]:
    """Return the known losses of the consecutive rounds `records`, by the rounds completed."""
    training, holdout = [], []
    for index, record in enumerate(records, start=records[0].number - 1 if records else 0):
        if record.loss != UNKNOWN_LOSS:
            training.append((index + 1.0, record.loss))
        if record.holdout_loss is not None:
            holdout.append((float(index), record.holdout_loss))
    curves = {TRAINING_LOSS: training, HOLDOUT_LOSS: holdout}
    return {name: points for name, points in curves.items() if points}


@define_record
class Disclosure:
    """The replies that the server could attribute to one client during a request."""

    secure: bool
    unmasked: dict[str, list[str]]  # the types of reply, by client
    one_contributor: dict[str, list[str]]  # the fields of masked sums, by type of query


@define_record
class ModelResult:
    """One model's results. Only `audit` and `traces` need a retrained reference model."""

    name: str
    settings: dict[str, Any] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    removal: Removal | None = None
    quality: Quality | None = None
    metrics: dict[str, float | None] = field(default_factory=dict)
    cost: Cost | None = None
    checks: list[Check] = field(default_factory=list)
    audit: list[Check] = field(default_factory=list)
    traces: list[Check] = field(default_factory=list)
    by_class: dict[str, float] = field(default_factory=dict)
    by_client: dict[str, float] = field(default_factory=dict)
    mask_by_layer: dict[str, float] = field(default_factory=dict)
    curves: dict[str, list[tuple[float, float]]] = field(default_factory=dict)
    own_metrics: dict[str, str] = field(default_factory=dict)  # the meanings of a user's `metrics`


@define_record
class Coefficient:
    """A linear model's change in one output, for one unit of a column or for a category."""

    name: str
    coefficient: float
    odds_ratio: float | None = None
    hazard_ratio: float | None = None
    output: str | None = None  # the class, label or target, unless there is only one


@define_record
class Results:
    """The results of one command."""

    command: str
    request: str = ""
    headline: str
    failed: bool = False
    # Of the request that this command committed, if there is one.
    removal: Removal | None = None
    quality: Quality | None = None
    notes: list[str] = field(default_factory=list)
    models: list[ModelResult] = field(default_factory=list)
    epsilon: dict[str, float] = field(default_factory=dict)  # spent so far, by client
    score: str = "accuracy"  # the task's main metric, such as "F1" or "RMSE"
    coefficients: list[Coefficient] = field(default_factory=list)  # of the run's linear model
