"""Build the ledger entries of a request, or of a batch of requests."""

from collections.abc import Sequence
from dataclasses import replace

from fedunlearn.core.check_results import get_blocking_failures
from fedunlearn.core.config.schema import Config
from fedunlearn.core.config.stored_settings import get_immutable_settings
from fedunlearn.core.results import ORIGINAL, Cost, ModelResult
from fedunlearn.federation.server.countersignatures import collect_countersignatures
from fedunlearn.federation.server.federation import Federation
from fedunlearn.privacy.secure_aggregation.consent import build_disclosure
from fedunlearn.storage import ledger
from fedunlearn.storage.ledger import LedgerEntry
from fedunlearn.storage.run_directory import (
    Manifest,
)
from fedunlearn.storage.run_state import RunState
from fedunlearn.unlearning.checked_result import CheckedResult
from fedunlearn.unlearning.checks import evaluation
from fedunlearn.unlearning.requests.availability import (
    find_unavailable_clients,
)
from fedunlearn.unlearning.requests.batch import BatchItem


def build_ledger_entry(
    config: Config,
    run: RunState,
    federation: Federation,
    checked: CheckedResult,
    manifest: Manifest,
    model_hash: str,
) -> LedgerEntry:
    """Return one entry for the whole request, without its notes and scores."""
    result, unavailable = checked.result, find_unavailable_clients(run, federation)
    countersignatures = collect_countersignatures(federation)
    request_to_countersign = federation.query_context.countersignature_request
    return LedgerEntry(
        number=len(run.directory.read_ledger()) + 1,
        time=ledger.get_timestamp(),
        request=federation.request,
        method=result.settings.get("name", "none"),
        settings=result.settings,
        details=result.details,
        participants=sorted(federation.clients),
        model_before=manifest.hashes[manifest.current_weights_file],
        model_after=model_hash,
        checks=result.checks,
        statistics_before=evaluation.sum_statistics(checked.before.values()),
        statistics_after=evaluation.sum_statistics(checked.after.values()),
        accepted=bool(get_blocking_failures(result.checks)),
        kept=False,
        notes=[],
        cost=result.cost or Cost(),
        rounds=manifest.total_round_count,
        unavailable_clients=sorted(
            {*federation.request.clients, *unavailable} - federation.clients.keys()
        ),
        unavailable_retained_clients=unavailable,
        split=get_immutable_settings(manifest.config, ("seed", "data", "partition")),
        disclosure=build_disclosure(config.train, federation),
        epsilon=manifest.epsilon,
        row_count=None if federation.privacy.has_budget else federation.clients.requested_rows,
        countersignature_request=request_to_countersign if countersignatures else None,
        countersignatures=countersignatures,
    )


def pair_scores(
    models: Sequence[ModelResult], result: ModelResult
) -> dict[str, tuple[float, float]]:
    """Return each held-out and test metric of the original in `models`, and of `result`."""
    original = next((model.metrics for model in models if model.name == ORIGINAL), {})
    return {
        key: (before, after)
        for key, before in original.items()
        if key.startswith(("held_out_", "retain_test_"))
        and before is not None
        and (after := result.metrics.get(key)) is not None
    }


def split_ledger_entry(entry: LedgerEntry, items: Sequence[BatchItem]) -> list[LedgerEntry]:
    """Return consecutive copies of `entry`, each with the request and ticket of one item."""
    numbers = list(range(entry.number, entry.number + len(items)))
    return [
        replace(
            entry,
            number=number,
            request=item.request & entry.request,
            covered=item.request - entry.request,
            ticket=item.ticket,
            submitted=item.submission.submitted if item.submission else None,
            batch=numbers if len(numbers) > 1 else [],
        )
        for number, item in zip(numbers, items, strict=True)
    ]
