"""Resolve the ids in a request, and find the trained rows that are no longer in the files."""

import numpy as np

from fedunlearn.core.errors import QueryDeclinedError, find_nearest_name
from fedunlearn.core.requests import Selection
from fedunlearn.data.client_dataset import draw_uniform_by_id
from fedunlearn.federation.client import fingerprints
from fedunlearn.federation.client.partition import RowPartition
from fedunlearn.messages import MetadataQuery

HINT_CANDIDATE_COUNT = 20_000  # the ids that are compared with an unknown one


def map_requested_ids(partition: RowPartition, names: list[str]) -> dict[str, str]:
    """Map each id, row number or row reference in `names` to the id that the ledger uses.

    That is a row reference for a deleted row, and for a row that the ledger already names by one.
    """
    record, dataset, query_context = partition.record, partition.dataset, partition.query_context
    ids = dataset.resolve_ids(names)
    if record is None or dataset.has_ids or not names:
        return ids
    id_by_row = dict(zip(record.current_rows.tolist(), dataset.ids.tolist(), strict=True))
    for reference, row in record.row_orders.resolve_references(names).items():
        ids[reference] = id_by_row.get(row, reference)
    forgotten_rows = record.row_orders.resolve_references(query_context.forgotten.ids)
    references = {id_by_row.get(row): reference for reference, row in forgotten_rows.items()}
    return {name: references.get(row_id, row_id) for name, row_id in ids.items()}


def resolve_requested_ids(
    partition: RowPartition, query: MetadataQuery
) -> tuple[list[str], list[str]]:
    """Return the ids of the current request, and its names that match no past or present row."""
    forgotten_ids = set(partition.query_context.forgotten.ids)
    id_by_name = map_requested_ids(partition, partition.query_context.forget.ids)
    unmatched = [name for name in partition.query_context.forget.ids if name not in id_by_name]
    if query.deleted and may_have_unrecorded_rows(partition):
        deleted_ids = unmatched
    else:
        deleted_ids = _find_recorded_ids(partition, unmatched)
    ids = {*id_by_name.values(), *deleted_ids, *forgotten_ids.intersection(unmatched)}
    unknown_names = [name for name in unmatched if name not in ids]
    if query.fraction:
        ids.update(_draw_trained_ids(partition, query.fraction, query.fraction_classes))
    return sorted(ids if query.repeat else ids - forgotten_ids), unknown_names


def suggest_id(partition: RowPartition, unknown_name: str) -> str | None:
    """Return the id that is most like `unknown_name`, if `privacy.id_hints` allows that."""
    if not (partition.dataset.has_ids and partition.policy.privacy.id_hints):
        return None
    sorted_ids = np.sort(partition.dataset.ids)
    start = max(0, int(np.searchsorted(sorted_ids, unknown_name)) - HINT_CANDIDATE_COUNT // 2)
    candidates = sorted_ids[start : start + HINT_CANDIDATE_COUNT].tolist()
    return find_nearest_name(unknown_name, candidates)


def may_have_unrecorded_rows(partition: RowPartition) -> bool:
    """Return whether the request names rows here, and the model has trained without a record."""
    record, record_info = partition.record, partition.query_context.record
    request = partition.query_context.forget
    if record is None or record_info is None:
        return False
    names_rows = request != Selection()
    return bool(names_rows and record.unrecorded_until[0] >= record_info.retrained_at)


def has_missing_forget_rows(partition: RowPartition, with_labels: bool) -> bool:
    """Return whether the model was trained on requested rows that were since deleted or edited."""
    record, query_context = partition.record, partition.query_context
    if record is None or query_context.record is None:
        return False
    is_missing = record.find_missing_versions(query_context.record.retrained_at, with_labels)
    is_missing &= ~record.match_selection(query_context.forgotten)
    # Deleting rows shifts the numbers of the others, so a number may mean any missing row.
    if query_context.forget.ids and not partition.dataset.has_ids:
        return bool(is_missing.any())
    return bool((is_missing & record.match_selection(query_context.forget)).any())


def count_requested_rows(partition: RowPartition) -> int:
    """Count the rows that the request removes, whether trained on, held out or since deleted."""
    record, query_context = partition.record, partition.query_context
    if record is None or query_context.record is None:
        return int(partition.requested_mask.sum())
    is_missing = record.find_missing_versions(query_context.record.retrained_at)
    if is_missing.any():
        is_missing &= record.match_selection(query_context.forget)
        is_missing &= ~record.match_selection(query_context.forgotten)
    is_missing[record.current_versions[partition.requested_mask]] = True
    return int(np.count_nonzero(np.bincount(record.first_version[is_missing])))


def match_subject_ids(partition: RowPartition) -> list[int]:
    """Return 1 for each subject id of the request that a past or present row has, and else 0."""
    subject_ids, record = partition.query_context.forget.subject_ids, partition.record
    if not (subject_ids and partition.dataset.has_ids):
        return [0] * len(subject_ids)
    id_hashes = partition.original_id_hashes if record is None else record.id_hashes
    return fingerprints.is_in(fingerprints.hash_texts(subject_ids), id_hashes).astype(int).tolist()


def count_removed_subject_rows(partition: RowPartition) -> int:
    """Count the requested subjects' rows that an earlier request removed without a retraining."""
    record, query_context = partition.record, partition.query_context
    if record is None or query_context.record is None or not query_context.forget.subject_ids:
        return 0
    is_removed = record.match_selection(query_context.forgotten)
    if is_removed.any():
        is_removed &= record.last_trained >= query_context.record.retrained_at
        subjects = Selection(subject_ids=query_context.forget.subject_ids)
        is_removed &= record.match_selection(subjects)
    return len(np.unique(record.first_version[is_removed]))


def count_missing_trained_rows(partition: RowPartition) -> int:
    """Count the trained rows that were deleted or edited, apart from forgotten ones."""
    record, query_context = partition.record, partition.query_context
    if record is None or query_context.record is None:
        return 0
    is_missing = record.find_missing_versions(query_context.record.retrained_at)
    if is_missing.any():
        is_missing &= ~record.match_selection(query_context.forgotten)
    return len(np.unique(record.first_version[is_missing]))


def _find_recorded_ids(partition: RowPartition, names: list[str]) -> list[str]:
    """Return those of `names` that were once the id or the number of a row."""
    if not names or (record := partition.record) is None:
        return []
    if partition.dataset.has_ids:
        is_recorded = fingerprints.is_in(fingerprints.hash_texts(names), record.id_hashes)
        return np.array(names)[is_recorded].tolist()
    row_count = len(np.unique(record.first_version))
    return [name for name in names if name.isdecimal() and int(name) < row_count]


def _draw_trained_ids(partition: RowPartition, fraction: float, classes: list[int]) -> list[str]:
    """Return the ids of a seeded `fraction` of the trained rows of `classes`, or of all classes."""
    if not partition.policy.simulated:
        raise QueryDeclinedError(
            "request.fraction is for simulations: it makes a client list its ids.",
            code="simulation-only",
        )
    mask = partition.present_mask & partition.trained_mask
    if classes:
        mask &= np.isin(partition.dataset.y, classes)
    ids = partition.dataset.ids[mask]
    order = np.argsort(draw_uniform_by_id(ids, partition.query_context.seed, "request"))
    return ids[order[: round(fraction * len(ids))]].tolist()
