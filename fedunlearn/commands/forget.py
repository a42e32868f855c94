"""The command `forget`: process one request, or all pending ones, and replace the run's model."""

from dataclasses import replace

from fedunlearn.commands.commit import commit_request
from fedunlearn.commands.context import CommandOptions, Context, RequiredClients
from fedunlearn.commands.setup.preflight import connect_federation, prepare_model
from fedunlearn.commands.setup.unlearning_context import (
    build_unlearning_context,
)
from fedunlearn.core.config.schema import Config
from fedunlearn.core.errors import (
    InputError,
    build_unknown_name_error,
)
from fedunlearn.core.results import ORIGINAL, ModelResult, Results
from fedunlearn.federation.server.countersignatures import request_countersignatures
from fedunlearn.privacy.differential_privacy.budget_checks import (
    require_request_budget,
)
from fedunlearn.runtime.engines.simulation import start_engine
from fedunlearn.storage.run_directory import (
    RunDirectory,
)
from fedunlearn.unlearning.checked_result import CheckedResult, run_and_check_method
from fedunlearn.unlearning.checks import evaluation
from fedunlearn.unlearning.checks.server_evaluation import compute_test_metrics
from fedunlearn.unlearning.methods.interface import MethodResult
from fedunlearn.unlearning.requests.availability import (
    was_trained_on,
)
from fedunlearn.unlearning.requests.batch import Batch
from fedunlearn.unlearning.requests.exclusions import note_reused_ids
from fedunlearn.unlearning.requests.parsing import REQUEST_SYNTAX
from fedunlearn.unlearning.requests.resolution import RequestResolver, read_configured_ids
from fedunlearn.unlearning.requests.subjects import describe_shared_ids

ALREADY_PROCESSED = "All of this request was honoured before. Nothing was changed."
APPROXIMATE_WORK_FRACTION = 0.3  # the typical cost of an approximate method, relative to training


def _estimate_rounds(config: Config, directory: RunDirectory) -> float:
    fraction = 1 if config.method.repeats_training else APPROXIMATE_WORK_FRACTION
    return fraction * config.train.rounds


OPTIONS = CommandOptions(
    estimate_rounds=_estimate_rounds,
    required_clients=RequiredClients.ANY,
    tolerates_deleted_data=True,
)


def run_forget(context: Context) -> Results:
    """Process the request in the settings, or else the pending ones, with one unlearning."""
    config, run, notes, method = context.config, context.run, context.notes, context.config.method
    resolver = RequestResolver(
        config, run, notes, method, accepts_quorum=True, accepts_removed_classes=True
    )

    # Load the requests.
    if not config.request.is_empty:
        run.queue.require_unused_ticket(config.request.ticket)
        batch = Batch(resolver, configured_ids=read_configured_ids(config, context.data))
    elif pending_batch := _load_pending_batch(resolver, config.request.ticket):
        batch = pending_batch
    elif config.request.ticket:
        return Results(command="forget", headline=ALREADY_PROCESSED)
    else:
        return Results(command="forget", headline="No request is waiting. Nothing was changed.")

    # Connect, collect the clients' metadata under the requests, and validate.
    federation = request_countersignatures(connect_federation(context, [method]), run.directory)
    federation = batch.collect_metadata(federation)
    federation = prepare_model(context, federation, [method])
    resolver.validate(federation, [method])
    job = build_unlearning_context(context, federation)
    if not batch.items:
        hints = _describe_inexact_requests(run.directory)
        return Results(command="forget", headline=ALREADY_PROCESSED, notes=hints)
    federation = job.federation
    note_reused_ids(notes, federation)

    # Run the method and the checks, unless the model was never trained on the forget data.
    if was_trained_on(run, federation):
        require_request_budget(config, run.directory, federation, method)
        start_engine(federation)
        checked = run_and_check_method(job, method)
        original = ModelResult(
            name=ORIGINAL,
            metrics=evaluation.compute_metrics(federation, checked.before),
            by_client=evaluation.compute_client_scores(federation, checked.before),
        )
        weights = checked.method_result.weights
        original.metrics |= compute_test_metrics(context.data, federation, job.original)
        checked.result.metrics |= compute_test_metrics(context.data, federation, weights)
        models = [original, checked.result]
    else:
        checked = CheckedResult(MethodResult(job.original), {}, {}, ModelResult(name=ORIGINAL))
        models = []

    results = commit_request(context, job, checked, models, config.keep, items=batch.items)
    is_simulated = config.engine.name != "superlink" and context.supplied.grid is None
    hints = describe_shared_ids(federation, context.data.clients if is_simulated else None)
    return replace(results, notes=[*results.notes, *hints, *batch.describe_errors()])


def _describe_inexact_requests(directory: RunDirectory) -> list[str]:
    """Return a note on how to repeat the last request, unless its removal was exact."""
    ledger = directory.read_ledger()
    entries = [entry for entry in ledger if not (entry.admitted or entry.method == "none")]
    if not entries or entries[-1].is_exact:
        return []
    return [
        f"The removal of request {entries[-1].number} is {entries[-1].removal}, and not exact. To"
        " make it exact, repeat it with method=fast_retrain or method=retrain."
    ]


def _load_pending_batch(resolver: RequestResolver, ticket: str | None) -> Batch | None:
    """Return the pending request with `ticket`, or all of them. Return None if there is none."""
    queue = resolver.run.queue
    if not queue.path.exists() and ticket is None:
        raise InputError(
            f"Say what to forget: {REQUEST_SYNTAX}. Or first queue it, with submit.",
            code="empty-request",
        )
    with queue.acquire_lock():
        pending = queue.list_pending()
    if selected := [submission for submission in pending if ticket in (None, submission.ticket)]:
        others = [submission for submission in pending if ticket not in (None, submission.ticket)]
        return Batch(resolver, selected, others)
    entries = resolver.run.directory.read_ledger()
    if ticket is not None and all(entry.admitted or entry.ticket != ticket for entry in entries):
        raise build_unknown_name_error(
            "ticket", ticket, (submission.ticket for submission in pending)
        )
    return None
