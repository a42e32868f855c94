"""SALSA's exchange: clients update the model, and the server fits the length of the mean step."""

from dataclasses import replace
from typing import ClassVar

from fedunlearn.core.config.fields import Natural, define_record
from fedunlearn.core.errors import InputError
from fedunlearn.core.seeds import derive_seed
from fedunlearn.federation.client.site import Site
from fedunlearn.federation.server.transport import ReplySpec
from fedunlearn.messages import ClientMetadata, Query, Reply, SalsaStep, Update
from fedunlearn.numerics.models.weights import Weights, get_trainable_parameters
from fedunlearn.numerics.training import salsa
from fedunlearn.unlearning.methods.context import UnlearningContext
from fedunlearn.unlearning.methods.interface import MethodResult, QueryHandlers
from fedunlearn.unlearning.methods.salsa.settings import SalsaSettings

# The parts of a request, named by their presets. Classes come last, so no later step restores them.
REQUEST_PARTS = ("samples", "class")
LIMITATION_NOTE = (
    "SALSA changes what the model predicts for the forget rows. It does not remove the memory of"
    " ordinary rows, or the traces of a class. method=auto removes both."
)


@define_record
class SalsaCount(Query):
    """Count the forget rows that keep their top class, at points from `weights` to `end`."""

    kind: ClassVar[str] = "evaluate.salsa"
    for_target_clients: ClassVar[bool] = True
    weights: Weights
    end: Weights
    classes: list[int]


@define_record
class Counts(Reply):
    counts: list[Natural]
    rows: Natural


def run_salsa(job: UnlearningContext, settings: SalsaSettings) -> MethodResult:
    """Run SALSA for each part of the request, on the clients that have its rows."""
    weights, steps = job.weights, []
    can_measure_utility = job.federation.clients.can_score or job.on_test_data is not None
    for part in REQUEST_PARTS:
        if not (client_names := select_target_clients(job, part)):
            continue
        if part == "samples" and settings != type(settings)() and not can_measure_utility:
            raise InputError(
                "SALSA with these settings can collapse a model, and there are no held-out rows or"
                " data.test to detect that. Use its defaults, or name test data.",
                code="salsa-needs-test-data",
            )
        steps.append(f"Ran SALSA for the {part} on {len(client_names)} clients.")
        query = _create_query(job, settings, weights, part)
        if query.schedule.fit_length:
            weights, lr_factor, step_length, *_ = fit_step_length(job, query, client_names)
            if lr_factor > 1:
                steps.append(f"That changed too little, so ran it at {lr_factor} times the rate.")
            steps.append(f"Took {step_length:.2f} times their mean change.")
        else:
            weights = job.average_updates(query, client_names)
    return MethodResult(weights, details={"steps": steps}, notes=[LIMITATION_NOTE])


def select_target_clients(job: UnlearningContext, part: str) -> list[str]:
    """Return the clients with rows of `part`. For a class, prefer those that need no padding."""

    def count_rows(metadata: ClientMetadata) -> int:
        class_row_count = metadata.forget_in_classes
        return class_row_count if part == "class" else metadata.forget - class_row_count

    clients = job.federation.clients
    client_names = [
        name
        for name in clients.target_clients
        if count_rows(clients[name]) or (part == "samples" and clients[name].may_have_forget_rows)
    ]
    unpadded = [
        name for name in client_names if count_rows(clients[name]) >= clients[name].min_samples
    ]
    return unpadded if unpadded and part == "class" else client_names


def fit_step_length(
    job: UnlearningContext, query: SalsaStep, client_names: list[str]
) -> salsa.LineSearchResult:
    """Run `query`, and scale the clients' mean update by a line search on their counts."""
    expected = ReplySpec(
        Counts,
        validator=lambda reply: (
            None if len(reply.counts) == len(salsa.STEP_LENGTHS) else "skipped a length"
        ),
    )

    def train_clients(lr_factor: int) -> Weights:
        schedule = replace(query.schedule, lr=lr_factor * query.schedule.lr)
        weights = job.average_updates(replace(query, schedule=schedule), client_names)
        return job.federation.select_parameters(weights)

    def count_unchanged(end: Weights) -> tuple[list[int], int]:
        count_query = SalsaCount(weights=query.weights, end=end, classes=query.classes)
        total = job.federation.aggregate_replies(count_query, client_names, expected)
        return total.counts, total.rows

    return salsa.search_step_length(
        query.weights, train_clients, count_unchanged, bool(query.classes)
    )


def _create_query(
    job: UnlearningContext, settings: SalsaSettings, weights: Weights, part: str
) -> SalsaStep:
    classes = job.federation.forgotten.classes + job.federation.request.classes
    return SalsaStep(
        weights=weights,
        schedule=settings.build_schedule(part),
        classes=classes if part == "class" else [],
        seed=derive_seed(job.seed, "salsa"),
    )


def handle_step(site: Site, query: SalsaStep) -> Update:
    """Update the model on a client's forget rows."""
    model = site.load(query.weights)
    sample_indices = site.forget_part(of_classes=bool(query.classes))
    site.salsa(model, site.padded_forget(sample_indices), query)
    return Update(values=get_trainable_parameters(model), weight=len(sample_indices))


def handle_count(site: Site, query: SalsaCount) -> Counts:
    """Count a client's forget rows that keep their top class, for each step length."""
    model, endpoints = site.load(query.weights), (query.weights, query.end)
    forget_indices = site.forget_part(of_classes=bool(query.classes))
    sample_indices = site.padded_forget(forget_indices)
    site.protection.require_minimum(sample_indices)
    counts = salsa.count_unchanged_predictions(
        model, site.transform, site.inputs, sample_indices, endpoints, query.classes
    )
    if not len(forget_indices):  # it was queried to hide which clients have a subject
        return Counts(counts=[0] * len(counts), rows=0)
    return Counts(counts=counts, rows=len(sample_indices))


QUERY_HANDLERS: QueryHandlers = {SalsaStep: handle_step, SalsaCount: handle_count}
