"""Renamed fields keep their keys in a client's state files and in the ledger."""

import numpy as np

from fedunlearn.federation.client.training_record import TrainingRecord
from fedunlearn.messages import DatasetStatistics, EvaluationReply
from fedunlearn.storage.client_state import read_arrays
from tests.client.sites import SPEC, make_one_hot_dataset


def test_training_record_round_trips_under_stored_keys(tmp_path):
    path = tmp_path / "north.rows"
    record = TrainingRecord.read(path)
    record.update_versions(make_one_hot_dataset(5, holdout_count=2), SPEC)
    record.write(path)
    arrays = read_arrays(path)
    assert arrays.keys() == {
        *("id", "spelling", "halves", "label", "first_version", "holdout", "exact_id", "late"),
        *("last_trained", "today", "unrecorded_until"),
    }
    assert arrays["holdout"].tolist() == [False, False, False, True, True]
    np.testing.assert_equal(vars(TrainingRecord.read(path)), vars(record))


def test_reply_fields_keep_ledger_names():
    assert EvaluationReply.get_ledger_field_name("statistics.errors") == "tallies.errors"
    path = "columns.clients_with_missing_values"
    assert DatasetStatistics.get_ledger_field_name(path) == "columns.gaps"
