"""Clients that join after the run has started."""

import pytest

import fedunlearn
from tests.serving.tables import make_table


def open_run(directory, client_count, **settings):
    """Open the run with the first `client_count` clients. The last has a new column and ward."""
    late_table = make_table(120, 2).assign(height=range(0, 360, 3))
    late_table.loc[:40, "ward"] = "Isolation"
    clients = {"east": make_table(120, 0), "north": make_table(120, 1), "late": late_table}
    data = {"label": "outcome", "id": "patient"}
    clients = dict(list(clients.items())[:client_count])
    return fedunlearn.Run("mlp", clients, dir=directory, data=data, engine="inline", **settings)


@pytest.mark.parametrize(
    ("secure", "owner"), [(False, "Client late has"), (True, "The clients now have")]
)
def test_training_records_a_joining_client_once(tmp_path, secure, owner):
    open_run(tmp_path, 2, privacy={"secure": secure}).train(rounds=1)
    run = open_run(tmp_path, 3)
    _, column_note, category_note = run.train(rounds=2).details.notes
    assert "late" in column_note and column_note.endswith(": height.")
    assert category_note.startswith(owner) and ": 1 in 'ward'." in category_note
    assert not run.train(rounds=3).details.notes
    (entry,) = run.ledger.itertuples()
    assert (entry.joined, entry.rounds) == (["late"], 1)
    status = run.status()
    assert status.clients.joined.dropna().to_dict() == {"late": entry.time}
    assert status.requests.state.tolist() == ["joined"] and category_note in str(status)
    assert "a client joins" in (tmp_path / "receipt-1.html").read_text()
    fedunlearn.verify_receipt(tmp_path, tmp_path / "receipt-key.pub")
    assert not run.audit().failed


def test_request_records_a_client_that_joins_with_it(tmp_path):
    open_run(tmp_path, 2).train(rounds=1)
    run = open_run(tmp_path, 3)
    result = run.forget(samples={"east": ["000001"]}, accept=True)
    assert any(note.endswith(": height.") for note in result.details.notes)
    run.train(rounds=2)
    assert run.ledger.joined.tolist() == [["late"]]
    assert run.status().clients.joined.dropna().index.tolist() == ["late"]
