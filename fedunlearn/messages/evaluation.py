"""The query for the checks' statistics, and its reply."""

from dataclasses import field
from typing import ClassVar

from fedunlearn.core.config.fields import NonNegative, define_record
from fedunlearn.core.evaluation_statistics import EvaluationStatistics
from fedunlearn.messages.base import Query, Reply
from fedunlearn.numerics.models.weights import Weights


@define_record
class Evaluate(Query):
    """Score each model. The first is the baseline that the others are compared with."""

    kind: ClassVar[str] = "evaluate.checks"
    accepts_features: ClassVar[bool] = True
    models: list[Weights]
    recall_tolerances: list[float]  # by class: the fraction of correct predictions that may be lost
    forget_fraction: NonNegative = 0.0  # of all training rows
    # Classes with too few held-out rows, whose retained training rows are scored too.
    training_classes: list[int] = field(default_factory=list)
    watermark_strength: NonNegative = 0.0  # as in training
    retained_only: bool = False  # saves scoring the forget rows
    # Where statistics are masked, each client checks its degradation against this, at each z-score.
    client_limit: NonNegative = 0.0
    client_z_scores: list[float] = field(default_factory=list)


@define_record
class EvaluationReply(Reply):
    """The statistics of each model, in the query's order."""

    ledger_name = "Tallies"
    statistics: list[EvaluationStatistics]
