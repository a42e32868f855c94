"""Under secure aggregation, the coordinator does not learn which clients have a subject."""

import numpy as np
import pytest

from fedunlearn.core.errors import InputError
from fedunlearn.federation.server.training import Training
from fedunlearn.messages import ClientMetadata, Masked
from fedunlearn.numerics.models.weights import copy_weights
from fedunlearn.privacy.secure_aggregation.masked_counts import decode_flags, encode_flags
from fedunlearn.storage.run_directory import RunDirectory
from tests.commands.clinics import (
    SHARED_ID,
    SHARED_ROWS,
    find_untrained_rows,
    make_clinics,
    open_run,
)
from tests.privacy.recording import record_replies

SECURE = {"privacy": {"secure": True, "min_samples": 32, "min_scored": 10}}


def observe_commands(directory, monkeypatch, holder):
    """Return all plaintext that the coordinator gets of a subject with a rare label at `holder`."""
    clinics = make_clinics()
    for name, (_, y, ids) in clinics.items():
        y %= 3
        if name == holder:
            y[9], ids[9] = 3, "subject"
        clinics[name][1] = np.array(list("abcd"))[y]
    open_run(directory, clinics, **SECURE).train(rounds=2)
    with record_replies(monkeypatch) as replies:
        open_run(directory, clinics, **SECURE).submit(subject_ids=["subject"])
        open_run(directory, clinics, **SECURE).train(rounds=3)
        result = open_run(directory, clinics, **SECURE).forget(method="puf", accept=True)
        clinics[holder] = [np.delete(array, 9, 0) for array in clinics[holder]]
        open_run(directory, clinics, **SECURE).train(rounds=4)
    observations = []
    for reply in replies:
        if reply.kind == "query.survey":
            observations.append(vars(reply.decode(ClientMetadata)) | {"public_key": None})
        elif reply.kind != "query.unmask":
            observations.append((reply.kind, reply.decode(Masked).layout))
    (entry,) = open_run(directory, clinics, **SECURE).ledger.to_dict("records")
    assert entry["row_count"] == 1
    assert RunDirectory(directory).read_manifest().model.labels == ["a", "b", "c", None]
    keys = "request", "participants", "disclosure", "notes"
    return observations, [entry[key] for key in keys], result.details.notes


@pytest.mark.integration
def test_plaintext_is_the_same_whichever_client_has_the_subject(tmp_path, monkeypatch):
    east, west = (observe_commands(tmp_path / name, monkeypatch, name) for name in ("east", "west"))
    assert east[0] and east == west


@pytest.mark.integration
@pytest.mark.parametrize("privacy", [{}, {"epsilon": 8.0, "labels": list("0123")}])
def test_masked_lookup_finds_subjects_and_rejects_others(tmp_path, privacy):
    clinics, settings = make_clinics(), {"privacy": {"secure": True} | privacy}
    run = open_run(tmp_path, clinics, **settings)
    run.train(rounds=2)
    with pytest.raises(InputError, match=r"1 of the subject ids: 'nobody'"):
        run.forget(subject_ids=[SHARED_ID, "nobody"])
    result = run.forget(subject_ids=[SHARED_ID], accept=True)
    if privacy:
        assert "subject at the available clients has up to 3 rows" in repr(result)
    else:
        assert run.ledger.row_count.tolist() == [3]
        assert find_untrained_rows(tmp_path, clinics) == SHARED_ROWS


@pytest.mark.integration
def test_masked_counts_keep_totals_exact_and_perturb_those_of_a_subset(tmp_path):
    clinics = make_clinics()
    run = open_run(tmp_path, clinics, **SECURE)
    run.train(rounds=2)
    class_count = sum(int((y == 1).sum()) for _, y, _ in clinics.values())
    subject_count = sum(
        int(((ids == SHARED_ID) & (y != 1)).sum()) for _, y, ids in clinics.values()
    )
    with run.federation(subject_ids=[SHARED_ID], classes=[1]) as federation:
        clients = federation.clients
        assert clients.forget_rows == class_count + subject_count
        assert clients.retained_rows == 240 - clients.forget_rows
        assert sorted(clients.target_clients) == sorted(clinics)
        query = Training(federation).prepare_round(1, copy_weights(federation.model))
        totals = [
            federation.aggregate_replies(query.query, names, query.expected).weight
            for names in (list(clinics), ["east", "west"])
        ]
    assert totals[0] == clients.retained_rows
    assert totals[1] != round(totals[1])
    run.forget(subject_ids=[SHARED_ID], classes=[1], method="salsa", accept=True)
    assert run.ledger.row_count.tolist() == [class_count + subject_count]


def test_sum_of_flags_shows_whether_any_is_set_and_not_how_many():
    flags = np.repeat([[0, 1, 1], [0, 0, 1], [0, 0, 1]], 2000, axis=1)
    totals = [sum(values) for values in zip(*map(encode_flags, flags), strict=True)]
    assert decode_flags(totals) == flags.any(0).tolist()
    for part in (np.array(totals, float) / 2**128, np.array([t % 2**64 / 2**64 for t in totals])):
        _, one_client, three_clients = part.reshape(3, -1).mean(1)
        assert one_client == pytest.approx(three_clients, abs=0.1)
