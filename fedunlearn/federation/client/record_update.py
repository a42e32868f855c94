"""At each metadata query, a client compares its current rows with its training record."""

import numpy as np

from fedunlearn.core.errors import QueryDeclinedError, format_list
from fedunlearn.core.requests import parse_row_reference
from fedunlearn.federation.client.partition import RowPartition
from fedunlearn.federation.client.training_record import NEVER, TrainingRecord
from fedunlearn.messages import RecordInfo


def update_record(
    partition: RowPartition, record_info: RecordInfo, unavailable_keys: list[str]
) -> str | None:
    """Update the training record to the current rows, and return None.

    If the rows are those of a record in `unavailable_keys`, as after a client was renamed, change
    nothing and return that key.
    """
    query_context, dataset = partition.query_context, partition.dataset
    if query_context.model is None:
        raise QueryDeclinedError("The server named no model.", code="model-spec-missing")
    path = partition.policy.get_record_path(record_info.key)
    record = TrainingRecord.read(path)
    previous_versions, previous_count = record.current_versions, record.version_count
    record.update_versions(dataset, query_context.model)
    is_new_row = record.current_rows >= previous_count
    if is_new_row.any():
        new_hashes = record.feature_hashes[record.current_versions][is_new_row]
        if matching_key := _find_record_with_rows(partition, new_hashes, unavailable_keys):
            return matching_key

    partition.record = record
    record.flag_reused_ids(previous_count, query_context.forgotten)
    if not previous_count and record_info.has_contributed:
        training_mask = partition.present_mask & ~partition.holdout_mask
        record.unrecorded_until[0] = record_info.request_count
        record.last_trained[record.current_versions[training_mask]] = record_info.request_count
        _require_same_columns(partition)
    elif previous_count and is_new_row.any() and not dataset.has_ids:
        _require_recognizable_rows(partition, record, previous_versions)
    is_order_new = not dataset.has_ids and _record_row_order(
        record, previous_versions, record_info.timestamp_ns
    )
    if (
        is_order_new
        or record.version_count > previous_count
        or not np.array_equal(previous_versions, record.current_versions)
    ):
        record.write(path)
    return None


def _record_row_order(
    record: TrainingRecord, previous_versions: np.ndarray, timestamp_ns: int
) -> bool:
    """Add the current row order to the record's history. Return whether the history changed."""
    history, was_empty = record.row_orders, not record.row_orders.orders
    if was_empty:  # a new record, or one of a format that kept only the latest order
        history.add_order(record.first_version[previous_versions], 0)
    return history.add_order(record.current_rows, timestamp_ns) or was_empty


def _find_record_with_rows(
    partition: RowPartition, feature_hashes: np.ndarray, record_keys: list[str]
) -> str | None:
    """Return the first of `record_keys` whose trained rows largely match `feature_hashes`."""
    for key in record_keys:
        record = TrainingRecord.read(partition.policy.get_record_path(key))
        trained_hashes = record.feature_hashes[record.last_trained > NEVER]
        # Duplicate rows, as in a table of a few boolean columns, could be any client's.
        unique_hashes, counts = np.unique(trained_hashes, return_counts=True)
        shared_count = np.isin(unique_hashes[counts == 1], feature_hashes).sum()
        half_count = min(len(trained_hashes), len(feature_hashes)) / 2
        if shared_count >= max(half_count, partition.policy.privacy.min_scored):
            return key
    return None


def _require_recognizable_rows(
    partition: RowPartition, record: TrainingRecord, previous_versions: np.ndarray
) -> None:
    """Decline if most rows have changed: without ids, only their content identifies them."""
    is_missing = ~np.isin(record.first_version[previous_versions], record.current_rows)
    query_context = partition.query_context
    requested_ids = [*query_context.forget.ids, *query_context.pending.ids]
    has_references = any(map(parse_row_reference, requested_ids))
    if (query_context.forgotten.ids or has_references) and is_missing.mean() > 0.5:
        raise QueryDeclinedError(
            "Most of its rows have changed since the last command, and they have no ids. So"
            " forgotten rows could be among them unrecognised. Restore the values as they were.",
            code="rows-unrecognizable",
        )


def _require_same_columns(partition: RowPartition) -> None:
    """Decline new columns: without a record, only a digest of all columns names a forgotten row."""
    dataset = partition.dataset
    new_columns = (partition.source_dataset.columns or {}).keys() - (dataset.columns or {}).keys()
    if new_columns and partition.query_context.forgotten.ids and not dataset.has_ids:
        raise QueryDeclinedError(
            f"Its table has no ids, and has gained the columns {format_list(sorted(new_columns))}."
            " So its forgotten rows cannot be recognised. Remove those columns for one command.",
            code="columns-added-without-ids",
        )
