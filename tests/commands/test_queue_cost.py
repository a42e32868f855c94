"""The work for N requests grows linearly with N. It is counted, not timed."""

from collections import Counter
from pathlib import Path

import pytest
from jinja2 import Environment

import fedunlearn
from fedunlearn.federation.server.federation import Federation
from fedunlearn.storage import ledger
from fedunlearn.storage.run_directory import RunDirectory
from tests.federations import make_blobs


@pytest.fixture
def call_counts(monkeypatch):
    """Count the calls of the operations that dominate a command's cost."""
    counts = Counter()

    def count_calls(owner, name):
        function = getattr(owner, name)

        def call_function(*arguments, **keywords):
            counts[name] += 1
            return function(*arguments, **keywords)

        monkeypatch.setattr(owner, name, call_function)

    count_calls(Federation, "collect_metadata")
    count_calls(RunDirectory, "read_manifest")
    count_calls(RunDirectory, "read_ledger")
    count_calls(Path, "read_bytes")
    count_calls(Path, "glob")
    count_calls(Environment, "compile")
    count_calls(ledger, "_hash_line")
    return counts


def create_run(request_count, *, row_count_at_b=150):
    """Return a trained run with `request_count` pending requests for one row each."""
    clients = {"a": make_blobs(150, 0), "b": make_blobs(row_count_at_b, 1)}
    run = fedunlearn.Run({"name": "mlp", "hidden": [4]}, clients, engine="inline")
    run.train(rounds=1)
    for row_number in range(request_count):
        run.submit(samples={"a": [row_number]})
    return run


def test_submit_does_the_same_work_for_any_queue_length(call_counts):
    run, counts_per_submit = create_run(1), []
    for row_number in range(1, 12):
        call_counts.clear()
        run.submit(samples={"a": [row_number]})
        counts_per_submit.append(dict(call_counts))
    assert counts_per_submit[0] == counts_per_submit[-1]
    assert "glob" not in counts_per_submit[0]


@pytest.mark.integration
def test_commands_parse_shared_files_a_fixed_number_of_times(call_counts):
    measurements = []
    for request_count in (2, 4, 32):  # the first run compiles the templates
        run = create_run(request_count)
        call_counts.clear()
        run.forget(method="retrain", accept=True)
        run.status()
        run.audit()
        measurements.append(call_counts.copy())
    _, small, large = measurements
    for operation in ("collect_metadata", "read_manifest", "read_ledger", "compile"):
        assert large[operation] == small[operation], operation
    for operation in ("read_bytes", "_hash_line"):
        assert large[operation] - small[operation] <= 8 * (32 - 4), operation


@pytest.mark.integration
def test_batch_stores_shared_fields_once_and_reads_back_whole():
    run = create_run(30)
    run.forget(method="retrain", accept=True)
    first_line, *other_lines = (run.dir / "ledger.jsonl").read_bytes().splitlines()
    assert max(map(len, other_lines)) < min(1200, len(first_line) / 3)
    entries = run.ledger
    assert entries.batch[29] == list(range(1, 31)) and entries.checks[29]
    first_entry, *_, last_entry = RunDirectory(run.dir).read_ledger()
    for name in ledger.BATCH_FIELDS:
        assert getattr(last_entry, name) == getattr(first_entry, name), name
    assert len({request["samples"]["a"][0] for request in entries.request}) == 30


def test_invalid_class_request_adds_a_fixed_number_of_metadata_queries(call_counts):
    run = create_run(32)
    for label in range(4):  # the last one would leave no rows
        run.submit(classes=[label], ticket=f"class {label}")
    call_counts.clear()
    run.forget(method="retrain", accept=True)
    assert call_counts["collect_metadata"] <= 9
    assert run.status().requests.state.tolist()[:34] == ["honoured"] * 34
    assert run.status().requests.set_index("ticket").state["class 3"] == "set aside"


def test_invalid_sample_request_is_found_by_bisection(call_counts):
    run = create_run(20, row_count_at_b=5)
    run.submit(samples={"a": range(150)}, ticket="all rows")
    for row_number in range(20, 31):
        run.submit(samples={"a": [row_number]})
    call_counts.clear()
    run.forget(method="retrain", accept=True)
    assert call_counts["collect_metadata"] <= 2 * 5 + 3
    assert run.status().requests.query("state != 'honoured'").ticket.tolist() == ["all rows"]
