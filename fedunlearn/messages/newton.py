"""The queries of Newton's method for convex models, and their replies."""

from typing import ClassVar

from fedunlearn.core.config.fields import Finite, Natural, define_record
from fedunlearn.messages.base import Query, Reply
from fedunlearn.messages.evaluation import Evaluate, EvaluationReply
from fedunlearn.numerics.models.weights import Weights


@define_record
class NewtonStep(Query):
    """Sum the loss and its derivatives in the linear head, over the retained rows."""

    kind: ClassVar[str] = "train.newton"
    accepts_features: ClassVar[bool] = True
    weights: Weights  # that determine the head's features
    tensors: Weights  # see `fedunlearn.numerics.convex.sums`


@define_record
class NewtonSums(Reply):
    """The sums that a `NewtonStep` asks for; None if there are too few retained rows."""

    sums: Weights | None = None
    holdout_loss: Finite = 0.0  # of the query's weights, summed over `holdout_count` rows
    holdout_count: Natural = 0


@define_record
class Certify(Evaluate):
    """Score each model, and also sum the gradient of the last one. That saves a round trip."""

    kind: ClassVar[str] = "evaluate.certify"


@define_record
class Certificate(EvaluationReply):
    """The statistics of each model, and the last one's loss and gradient as in `NewtonSums`."""

    ledger_name = "Certificate"
    sums: Weights | None = None
