"""Hide which clients have a subject, by masking every count that would change with its rows.

That holds from the first request with subject ids on, since the difference of two row counts
would reveal the subject's client. A client then sends in plaintext only whether it meets the
minimum counts. The server gets the totals, and gives each client an equal share of them.
"""

import secrets
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from fedunlearn.core.errors import FedUnlearnError
from fedunlearn.core.seeds import derive_seed
from fedunlearn.data.client_dataset import get_class_indices
from fedunlearn.federation.client.site import Site
from fedunlearn.federation.server.participants import Participants
from fedunlearn.messages import (
    ClientMetadata,
    DatasetStatistics,
    MetadataQuery,
    StatisticsQuery,
    Update,
)

FLAG_BITS = 64
MAX_WEIGHT_NOISE_FRACTION = 0.25
# The fields that are summed as they are, and shared among all clients.
SUMMED_FIELDS = (
    *("requested", "held_out", "reused_id_count", "missing_trained_count"),
    *("removed_subject_rows", "rows_per_subject"),
)
# The entries of `DatasetStatistics.row_counts`.
COUNT_NAMES = (
    *SUMMED_FIELDS,
    *("training_rows", "other_retained_rows", "class_rows", "other_forget_rows"),
    *("scoring_clients", "lacks_forget_data"),
)


def needs_masked_counts(site: Site) -> bool:
    """Return whether the client must send no exact count of its rows."""
    return site.policy.secure and site.query_context.has_subject_ids


def remove_counts(site: Site, query: MetadataQuery, exact: ClientMetadata) -> ClientMetadata:
    """Return `exact` with each count replaced by a lower bound that does not show a subject."""
    has_subjects = bool(site.query_context.forget.subject_ids) and exact.has_ids
    class_rows = _round_down(exact.forget_in_classes, exact.min_samples)
    spec = site.query_context.model
    zero_counts: dict[str, Any] = dict.fromkeys(SUMMED_FIELDS, 0)
    has_other_rows = exact.forget > exact.forget_in_classes and not has_subjects
    return replace(
        exact,
        **zero_counts,
        has_masked_counts=True,
        labels=_add_model_labels(site, exact.labels),
        classes=max(exact.classes, spec.classes if spec else 0),
        retained=exact.min_samples if exact.can_train else min(exact.retained, 1),
        too_few_retained_ids=not exact.can_train,
        too_few_ids=not exact.is_eligible,
        forget=class_rows + has_other_rows,
        forget_in_classes=class_rows,
        may_have_forget_rows=has_subjects and exact.is_eligible,
        forget_rows_missing=query.deleted and exact.unrecorded,
        can_score=False,
        subject_matches=[],
    )


def add_counts(
    site: Site, query: StatisticsQuery, statistics: DatasetStatistics, exact: ClientMetadata
) -> DatasetStatistics:
    """Return `statistics` with the counts in `exact`, in a form that adds up over clients."""
    has_subjects = bool(site.query_context.forget.subject_ids)
    is_too_small = has_subjects and exact.forget > 0 and not exact.is_eligible
    counts = {name: getattr(exact, name) for name in SUMMED_FIELDS} | {
        "training_rows": exact.retained if exact.can_train else 0,
        "other_retained_rows": 0 if exact.can_train else exact.retained,
        "class_rows": exact.forget_in_classes,
        "other_forget_rows": exact.forget - exact.forget_in_classes,
        "scoring_clients": int(exact.can_score),
        "lacks_forget_data": encode_flags([exact.forget_rows_missing or is_too_small])[0],
    }
    has_label = [True] * len(query.labels)
    if spec := site.query_context.model:
        classes = set(get_class_indices(exact.labels or [], spec))
        has_label = [index in classes for index in get_class_indices(query.labels, spec)]
    return replace(
        statistics,
        row_counts=[counts[name] for name in COUNT_NAMES],
        subject_flags=encode_flags(exact.subject_matches),
        label_flags=encode_flags(has_label),
    )


def list_common_labels(clients: Participants) -> list[str]:
    """Return the labels that all clients list, as they do the model's, whether they have them."""
    label_sets = [set(metadata.labels) for metadata in clients.values() if metadata.labels]
    return sorted(set.intersection(*label_sets)) if label_sets and clients.has_masked_counts else []


def distribute_counts(
    clients: Participants, query: StatisticsQuery, total: DatasetStatistics
) -> Participants:
    """Return `clients` with equal shares of the counts in `total`, so that all sums are exact."""
    if not clients.has_masked_counts:
        return clients
    if len(total.row_counts) != len(COUNT_NAMES) or len(total.label_flags) != len(query.labels):
        raise FedUnlearnError(
            "The clients sent a malformed total of their counts. Nothing was changed.",
            code="invalid-masked-total",
        )
    counts = dict(zip(COUNT_NAMES, total.row_counts, strict=True))
    has_label = zip(query.labels, decode_flags(total.label_flags), strict=True)
    absent_labels = {label for label, is_present in has_label if not is_present}
    shares = Participants({name: replace(clients[name]) for name in sorted(clients)})

    def distribute_count(
        count: int, fields: Iterable[str], predicate: Callable[[ClientMetadata], object]
    ) -> None:
        names = [name for name in shares if predicate(clients[name])] or list(shares)
        quotient, remainder = divmod(max(count, 0), len(names))
        for field in fields:
            for index, name in enumerate(names):
                value = getattr(shares[name], field) + quotient + (index < remainder)
                setattr(shares[name], field, value)

    for field in SUMMED_FIELDS:
        distribute_count(counts[field], [field], lambda client: client.retained)
    for client in clients.values():  # the lower bounds count already
        counts["training_rows" if client.can_train else "other_retained_rows"] -= client.retained
        counts["class_rows"] -= client.forget_in_classes
    has_other_rows = counts["other_forget_rows"] > 0
    counts["other_forget_rows"] -= sum(c.forget - c.forget_in_classes for c in clients.values())
    distribute_count(counts["training_rows"], ["retained"], lambda client: client.can_train)
    distribute_count(
        counts["other_retained_rows"],
        ["retained"],
        lambda client: client.retained and not client.can_train,
    )
    distribute_count(
        counts["class_rows"],
        ["forget", "forget_in_classes"],
        lambda client: client.forget_in_classes,
    )
    distribute_count(
        counts["other_forget_rows"],
        ["forget"],
        lambda client: client.may_have_forget_rows or client.forget > client.forget_in_classes,
    )
    for index, client in enumerate(shares.values()):
        client.can_score = index < counts["scoring_clients"]
        client.forget_rows_missing |= any(decode_flags([counts["lacks_forget_data"]]))
        client.may_have_forget_rows &= has_other_rows
        client.subject_matches = [] if index else decode_flags(total.subject_flags)
        client.labels = client.labels and [x for x in client.labels if x not in absent_labels]
    return shares


def encode_flags(flags: Iterable[object]) -> list[int]:
    """Return numbers whose sum over clients shows if any has set a flag, and not how many have.

    The low `FLAG_BITS` bits are random for a set flag, and else 0. Random high bits hide the carry.
    """
    return [
        secrets.randbits(2 * FLAG_BITS) if flag else secrets.randbits(FLAG_BITS) << FLAG_BITS
        for flag in flags
    ]


def decode_flags(totals: Iterable[int]) -> list[int]:
    """Return 1 for each sum of `encode_flags` in which a flag was set, and else 0."""
    return [int(total % 2**FLAG_BITS != 0) for total in totals]


def perturb_weight(site: Site, update: Update) -> Update:
    """Add a secret offset to the weight: the totals of several subsets would give each row count.

    It is at most `privacy.min_samples`, and the same in every round on the same rows.
    """
    key = site.protection.audit.derive_key(site.partition.retained_mask, "update weight")
    limit = min(site.protection.min_sample_count / max(update.weight, 1), MAX_WEIGHT_NOISE_FRACTION)
    factor = 1 + limit * (derive_seed(0, key) / 2**55 - 1)
    return replace(
        update,
        weight=update.weight * factor,
        loss=update.loss * factor,
        samples_passed=round(update.samples_passed * factor),
    )


def _round_down(count: int, min_count: int) -> int:
    """Return the largest of 0, 1 and `min_count` that does not exceed `count`."""
    return min_count if count >= min_count else min(count, 1)


def _add_model_labels(site: Site, labels: list[str] | None) -> list[str] | None:
    """Return all labels of the model, and those of `labels` that it lacks."""
    if labels is None or (spec := site.query_context.model) is None:
        return labels
    indices = zip(labels, get_class_indices(labels, spec), strict=True)
    unknown_labels = [label for label, index in indices if not 0 <= index < spec.classes]
    model_labels = spec.labels or list(map(str, range(spec.classes)))
    return sorted({*filter(None, model_labels), *unknown_labels})
