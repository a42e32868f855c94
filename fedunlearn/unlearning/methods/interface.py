"""The base class of unlearning methods, and their result."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fedunlearn.core.config.method_registry import MethodSettings
from fedunlearn.core.errors import QueryDeclinedError
from fedunlearn.core.results import Guarantee

if TYPE_CHECKING:
    from fedunlearn.core.check_results import Check
    from fedunlearn.federation.client.site import Site
    from fedunlearn.federation.server.federation import Federation
    from fedunlearn.messages import MethodStep, Query, Reply
    from fedunlearn.numerics.models.weights import Weights
    from fedunlearn.numerics.training.masks import Mask
    from fedunlearn.unlearning.checks.evaluation import StatisticsByClient
    from fedunlearn.unlearning.methods.context import UnlearningContext
    from fedunlearn.unlearning.methods.retrained_model import RetrainedModel

type QueryHandlers = Mapping[type[Query], Callable[[Site, Any], Reply]]


@dataclass(frozen=True)
class MethodResult:
    """The unlearned weights, with what the ledger and the report say about them."""

    weights: Weights
    mask: Mask | None = None  # the parameter entries that the method selected
    guarantee: Guarantee = Guarantee.APPROXIMATE
    details: dict[str, Any] = field(default_factory=dict)  # JSON values for the ledger
    notes: list[str] = field(default_factory=list)
    # The statistics before and after, and the check results, if the method has run the checks.
    checked: tuple[StatisticsByClient, StatisticsByClient, list[Check]] | None = None
    # Of a retraining: the model to commit. `weights` is the same function, in the previous layout.
    retrained_model: RetrainedModel | None = None


class Method(MethodSettings):
    """An unlearning method: its settings, its server function and its client handlers."""

    def validate(self) -> None:
        """Raise an InputError if the method cannot run. It is called before any training."""

    def unlearn(self, job: UnlearningContext) -> MethodResult:
        """Compute the unlearned model. It runs on the server."""
        raise NotImplementedError(f"method={self.name} does not define unlearn(job)")

    def handle_step(self, site: Site, query: MethodStep) -> Reply:
        """Answer a query from `job.create_step`. It runs on a client."""
        raise QueryDeclinedError(
            f"method={self.name} does not define handle_step(site, query).",
            code="client-step-undefined",
        )

    @classmethod
    def get_query_handlers(cls) -> QueryHandlers:
        """Return the client handler of each further query type that the method defines."""
        return {}

    def get_private_round_count(self, federation: Federation) -> int:
        """Return the number of rounds that the method spends of each client's privacy budget."""
        return getattr(self, "rounds", federation.train.rounds)
