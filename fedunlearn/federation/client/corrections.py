"""Find the old versions of the rows that a request names as corrected."""

from dataclasses import dataclass, field, replace

import numpy as np

from fedunlearn.federation.client import fingerprints, requested_rows
from fedunlearn.federation.client.partition import RowPartition
from fedunlearn.federation.client.training_record import NEVER


@dataclass(frozen=True)
class CorrectionMatches:
    """What a client has of a request's corrections."""

    subject_matches: list[int] = field(default_factory=list)  # 1 or 0 for each corrected subject
    unmatched_ids: list[str] = field(default_factory=list)  # of the corrected samples
    row_count: int = 0  # of the rows with an old version
    is_in_model: bool = False  # the model was trained on an old version, or may have been


def match_corrections(partition: RowPartition) -> CorrectionMatches:
    """Match each corrected id that has an edited or deleted row, and a row that is not forgotten.

    A client that has trained without a record cannot detect an edit, so it assumes one.
    """
    record, query_context = partition.record, partition.query_context
    corrections = query_context.forget.corrections
    if (
        record is None
        or query_context.record is None
        or not (corrections.ids or corrections.subject_ids)
    ):
        return CorrectionMatches([0] * len(corrections.subject_ids), corrections.ids)
    is_unrecorded = requested_rows.may_have_unrecorded_rows(partition)
    is_old = record.find_missing_versions(NEVER) | is_unrecorded
    is_old &= ~record.match_selection(query_context.forgotten)
    is_present = np.zeros(record.version_count, bool)
    is_present[record.current_versions[~partition.forgotten_mask]] = True

    def match_ids(ids: list[str]) -> np.ndarray:
        hashes = fingerprints.hash_texts(ids)
        has_old_row, has_present_row = (
            fingerprints.is_in(hashes, record.id_hashes[record.expand_to_rows(versions)])
            for versions in (is_old, is_present)
        )
        return has_old_row & has_present_row

    id_by_name = requested_rows.map_requested_ids(partition, corrections.ids)
    ids = [id_by_name.get(name, name) for name in corrections.ids]
    is_old_and_named = is_old & record.match_selection(replace(corrections, ids=ids))
    last_trained = record.last_trained[is_old_and_named]
    return CorrectionMatches(
        subject_matches=match_ids(corrections.subject_ids).astype(int).tolist(),
        unmatched_ids=[
            name
            for name, is_matched in zip(corrections.ids, match_ids(ids), strict=True)
            if not is_matched
        ],
        row_count=len(np.unique(record.first_version[is_old_and_named])),
        is_in_model=bool((last_trained >= query_context.record.retrained_at).any()),
    )
