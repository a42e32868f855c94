"""Pending requests: `submit`, `status`, `cancel`, and `forget` without a request."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import fedunlearn
from fedunlearn.storage.run_directory import QUEUE, RunDirectory
from tests.commands.helpers import RESET, CallbackProgress, select_rows
from tests.federations import (
    Run,
    make_blobs,
    record_crash_snapshots,
    rewrite_npz,
    run_command,
    select_custom_model,
    write_clients,
)
from tests.models import RowTrackingModel

RETRAIN = "method=retrain"


def submit_request(run, ticket, *request, expect=0):
    return run("submit", f"request.ticket={ticket}", *request, expect=expect)


def get_request_states(run):
    requests = fedunlearn.Run(dir=run.path).status().requests
    return dict(zip(requests.ticket, requests.state, strict=True))


def find_files_containing(run, text):
    paths = (path for path in run.path.rglob("*") if path.is_file())
    return {path.relative_to(run.path).parts[0] for path in paths if text in path.read_bytes()}


@pytest.mark.integration
def test_batch_is_unlearned_once_with_one_record_per_request(trained, tmp_path):
    combined = trained.copy_to(tmp_path / "together")
    requests = ["request.clients=[east]", "request.classes=[1]", trained.write_samples("west,r17")]
    combined("forget", *requests, *RESET)
    before = trained.state
    for ticket, request in zip("ABC", requests, strict=True):
        submit_request(trained, ticket, request)
    (tmp_path / "samples.csv").unlink()
    assert trained.state == before and "3 waiting, 0 honoured" in trained("status").text
    assert find_files_containing(trained, b'"r17"') == {QUEUE}
    assert all(path.stat().st_mode & 0o077 == 0 for path in trained.path.glob(f"{QUEUE}/*.json"))

    assert "A, B, C" in trained("forget", *RESET).text
    assert trained.model == combined.model
    recorded_requests = [
        {key: value for key, value in entry["request"].items() if value} for entry in trained.ledger
    ]
    assert recorded_requests == [
        {"clients": ["east"]},
        {"classes": [1]},
        {"samples": {"west": ["r17"]}},
    ]
    for entry, ticket in zip(trained.ledger, "ABC", strict=True):
        receipt = (trained.path / f"receipt-{entry['number']}.html").read_text()
        assert entry["ticket"] == ticket and entry["submitted"] <= entry["time"]
        assert entry["cost"]["round_trips"] == combined.ledger[0]["cost"]["round_trips"]
        for expected_text in (
            f"<dd>{ticket}</dd>",
            entry["submitted"],
            entry["hash"],
            "1 to 3 were",
        ):
            assert expected_text in receipt
    assert find_files_containing(trained, b'"r17"') == {"ledger.jsonl"}
    assert get_request_states(trained) == dict.fromkeys("ABC", "honoured")
    committed = trained.state
    trained("forget")
    assert trained.state == committed
    trained("audit", expect=combined("audit", expect=None).exit_code)
    assert [result["checks"] for result in trained.results.values()] == [
        result["checks"] for result in combined.results.values()
    ]


@pytest.mark.parametrize("ids, secure", [(True, False), (False, True)])
@pytest.mark.integration
def test_running_training_excludes_pending_rows_from_its_next_round(run, tmp_path, ids, secure):
    data = write_clients(tmp_path, names="abcd", rows=100, ids=ids, numbered=True)
    # With privacy.min_samples=1 no client resamples, so each round uses all retained rows.
    settings = "train.quorum=1", f"privacy.secure={secure}", "privacy.min_samples=1"
    run.train(*data, *select_custom_model("RowTrackingModel"), *settings)
    rounds = []
    actions = [
        lambda: submit_request(
            run, "A", "request.clients=[a]", run.write_samples(f"b,{'r' * ids}5")
        ),
        lambda: submit_request(run, "B", "request.classes=[3]"),
        lambda: run("cancel", "request.ticket=A"),
        lambda: run("status"),
    ]

    def record_round():
        rounds.append(set(RowTrackingModel.trained_on))
        RowTrackingModel.trained_on.clear()
        actions[len(rounds) - 1]()

    RowTrackingModel.trained_on.clear()
    result = fedunlearn.Run(
        dir=run.path, progress=CallbackProgress("Training", record_round)
    ).train(rounds=8)
    rows_of_a = {n for n in rounds[0] if n < 2000 or n == 2005}
    rows_of_b = {
        1000 * (k + 1) + n for k in range(4) for n in np.flatnonzero(make_blobs(100, k)[1] == 3)
    }
    assert 2005 in rows_of_a
    assert rounds[1:] == [
        rounds[0] - rows_of_a,
        rounds[0] - rows_of_a - rows_of_b,
        rounds[0] - rows_of_b,
    ]
    assert "excluded the rows of waiting requests" in repr(result)
    assert get_request_states(run) == {"A": "cancelled", "B": "waiting"}


@pytest.mark.integration
def test_other_requests_do_not_train_on_pending_rows(tracked_run, tmp_path):
    run = tracked_run
    submit_request(run, "A", "request.clients=[east]")
    submit_request(run, "B", run.write_samples(*(f"west,r{n}" for n in range(50))))
    RowTrackingModel.trained_on.clear()
    run("forget", "request.classes=[1]", RETRAIN, "request.ticket=C")
    assert {n // 1000 for n in RowTrackingModel.trained_on} == {2, 3}
    assert not RowTrackingModel.trained_on & set(range(3000, 3050))
    run("forget", "request.ticket=B")
    assert run.ledger[1]["method"] == "none"
    assert get_request_states(run) == {"C": "honoured", "B": "honoured", "A": "waiting"}


@pytest.mark.integration
def test_invalid_requests_are_set_aside_and_can_be_corrected_or_cancelled(trained):
    submit_request(trained, "typo", trained.write_samples("west,r1", "west,r9999"))
    submit_request(trained, "good", "request.clients=[east]")
    submit_request(trained, "all", "request.clients=[north,west]")
    submit_request(trained, "also good", trained.write_samples("west,r2"))
    text = trained("forget", RETRAIN).text
    assert re.search(r"Ticket typo .*west.*'r9999'.*\[unknown-ids\]", text)
    assert re.search(r"Ticket all .*\[request-matches-everything\]", text)
    assert [entry["ticket"] for entry in trained.ledger] == ["good", "also good"]
    assert "r9999" in trained("status").text and find_files_containing(trained, b"r9999") == {QUEUE}
    trained("train", "train.rounds=5", expect=2).assert_error("no-training-clients", "status")
    before = trained.state
    trained("forget", expect=2).assert_error("unknown-ids", "typo", "all")
    assert trained.state == before

    first_submitted = (
        fedunlearn.Run(dir=trained.path).status().requests.set_index("ticket").submitted["typo"]
    )
    submit_request(trained, "typo", trained.write_samples("west,r1", "west,r99"))
    trained("cancel", "request.ticket=all")
    trained("forget", RETRAIN)
    assert trained.ledger[2]["request"]["samples"] == {"west": ["r1", "r99"]}
    assert trained.ledger[2]["submitted"] == first_submitted and not find_files_containing(
        trained, b"r9999"
    )
    assert get_request_states(trained)["all"] == "cancelled"


@pytest.mark.integration
def test_damaged_queue_file_blocks_no_other_request(trained):
    submit_request(trained, "A", "request.classes=[1]")
    (damaged,) = trained.path.glob(f"{QUEUE}/*.json")
    damaged.write_bytes(damaged.read_bytes()[:40])
    submit_request(trained, "B", "request.classes=[2]")
    assert damaged.name in trained("forget", RETRAIN).text
    submit_request(trained, "A", "request.classes=[1]")
    assert get_request_states(trained) == {"B": "honoured", "A": "waiting"}


@pytest.mark.integration
def test_batch_that_fails_its_checks_stays_pending(trained):
    submit_request(trained, "A", "request.classes=[1]")
    submit_request(trained, "B", "request.clients=[east]")
    before = trained.state
    text = trained("forget", "method=finetune", "method.rounds=1", expect=3).text
    assert "A, B" in text and trained.state == before
    assert get_request_states(trained) == {"A": "waiting", "B": "waiting"}
    trained("forget", RETRAIN)
    # The retrained model has learned the other rows, whichever ledger entry of its batch is last.
    trained("forget", trained.write_samples(*(f"west,r{n}" for n in range(40))), *RESET)
    assert trained.ledger[2]["method"] == "reset"


@pytest.mark.integration
def test_row_numbers_are_resolved_per_request(run, tmp_path):
    run.train(*write_clients(tmp_path, ids=False))
    reference = run.copy_to(tmp_path / "alone")
    assert (
        "as this run last saw it"
        in submit_request(run, "A", run.write_samples("west,9", "east,1")).text
    )
    submit_request(run, "B", run.write_samples("west,10"))
    run("forget", RETRAIN)
    reference("forget", run.write_samples("west,10"), RETRAIN)
    assert run.ledger[1]["request"] == reference.ledger[0]["request"]
    assert run.ledger[0]["request"]["samples"].keys() == {"east", "west"}


@pytest.mark.integration
def test_rows_deleted_while_pending_are_forgotten_by_retraining(trained, tmp_path):
    submit_request(trained, "A", trained.write_samples(*(f"west,r{n}" for n in range(20))))
    submit_request(trained, "B", "request.clients=[east]")
    rewrite_npz(tmp_path / "clients/west.npz", lambda arrays: select_rows(arrays, np.s_[20:]))
    (tmp_path / "clients/east.npz").write_text("gone")
    trained("train", "train.rounds=5")
    trained("forget")
    assert [entry["details"]["retrained"] for entry in trained.ledger] == [True, True]


def test_ticket_for_forgotten_data_gets_a_receipt(trained):
    trained("forget", "request.clients=[east]", RETRAIN)
    model = trained.model
    submit_request(trained, "A", "request.clients=[east]", trained.write_samples("east,r3"))
    trained("forget")
    assert trained.model == model and trained.ledger[1]["ticket"] == "A"
    assert "Nothing was left to remove" in trained.read_receipt(2)


@pytest.mark.integration
def test_ticket_identifies_one_request(trained):
    submit_request(trained, "A", "request.classes=[1]")
    submit_request(trained, "A", "request.classes=[1]")
    assert len(list(trained.path.glob(f"{QUEUE}/*.json"))) == 1
    for name in ("submit", "forget"):
        result = trained(name, "request.ticket=A", "request.classes=[2]", expect=2)
        result.assert_error("ticket-pending")
    trained("cancel", "request.ticket=a", expect=2).assert_error("unknown-name", "'A'")
    trained("forget", RETRAIN)
    committed = trained.state
    submit_request(trained, "A", "request.classes=[1]")
    trained("forget", "request.ticket=A")
    assert trained.state == committed and not list(trained.path.glob(f"{QUEUE}/*.json"))
    for name in ("submit", "forget"):
        result = trained(name, "request.ticket=A", "request.classes=[2]", expect=2)
        result.assert_error("ticket-in-ledger")
    trained("cancel", "request.ticket=A", expect=2).assert_error("ticket-in-ledger")
    assert get_request_states(trained) == {"A": "honoured"}


@pytest.mark.integration
def test_tickets_are_stored_verbatim_and_escaped(trained, tmp_path):
    tickets = ["2027.10", "../../x", "<script>a</script>", "${oc.env:HOME}", "#7, O'Neil \\${a}\\"]
    for number, ticket in enumerate(tickets):
        submit_request(trained, ticket, trained.write_samples(f"west,r{number}"))
    submit_request(trained, "'in quotes'", "request.classes=[1]")
    trained("forget", RETRAIN)
    assert [entry["ticket"] for entry in trained.ledger] == [*tickets, "in quotes"]
    assert not any("<script>" in path.read_text() for path in trained.path.glob("*.html"))
    for ticket in ("", "a\nb", "\x1b[2J", "x" * 201):
        submit_request(trained, ticket, "request.classes=[2]", expect=2).assert_error(
            "invalid-ticket"
        )


def test_submit_rejects_invalid_requests(trained, tmp_path):
    for request, *expected_error in [
        ((), "empty-request"),
        (("request.clients=[nort]",), "unknown-name", "'nort'", "'north'"),
        (("request.classes=[4]",), "unknown-class", "4", "nearest is 3"),
        (("request.clients=[east,north,west]",), "request-matches-everything"),
        (("request.samples=nowhere.csv",), "unreadable-file", "nowhere.csv"),
        (("request.fraction=0.1",), "experiment-only-request", "request.fraction"),
    ]:
        trained("submit", *request, expect=2).assert_error(*expected_error)
    assert get_request_states(trained) == {}
    for arguments in (
        ["status"],
        ["submit", "request.classes=[1]"],
        ["cancel", "request.ticket=A"],
    ):
        Run(tmp_path / "none")(*arguments, expect=2).assert_error("run-not-found")
    assert not (tmp_path / "none").exists()


def test_forget_handles_concurrent_cancel_and_submit(trained):
    def forget_while(action):
        progress = CallbackProgress("Retraining", action)
        return fedunlearn.Run(dir=trained.path, progress=progress).forget(method="retrain")

    run, before = fedunlearn.Run(dir=trained.path), trained.state
    run.submit(classes=[1], ticket="A")
    with pytest.raises(fedunlearn.FedUnlearnError, match=r"\bA\b.*\[ticket-changed\]"):
        forget_while(lambda: run.cancel("A"))
    assert trained.state == before
    run.submit(samples={"west": ["r1"]}, request={"ticket": "B"})
    assert "Still waiting: 1" in repr(forget_while(lambda: run.submit(clients="east", ticket="C")))
    assert get_request_states(trained) == {"B": "honoured", "A": "cancelled", "C": "waiting"}
    assert list(run.status().clients.state) == ["leaving", "active", "active"]


@pytest.mark.integration
def test_crash_at_any_write_neither_loses_nor_repeats_a_request(trained, tmp_path, monkeypatch):
    submit_request(trained, "A", "request.classes=[1]")
    request = trained.write_samples("west,r17")
    with record_crash_snapshots(trained, tmp_path / "submit", monkeypatch) as snapshots:
        submit_request(trained, "B", request)
    for crashed_run in snapshots:
        submit_request(crashed_run, "B", request)
        assert get_request_states(crashed_run) == {"A": "waiting", "B": "waiting"}
        assert len([*crashed_run.path.glob(f"{QUEUE}/**/*.json*")]) == 2
    with record_crash_snapshots(trained, tmp_path / "forget", monkeypatch) as snapshots:
        trained("forget", RETRAIN)
    last_run_by_state = {}
    for crashed_run in snapshots:
        (state,) = set(
            get_request_states(crashed_run).values()
        )  # as a reader without the lock sees it
        last_run_by_state[state] = crashed_run
        with RunDirectory(crashed_run.path).acquire_lock():
            pending_tickets = [
                json.loads(path.read_text())["ticket"]
                for path in crashed_run.path.glob(f"{QUEUE}/*json")
            ]
        assert sorted(pending_tickets + [entry["ticket"] for entry in crashed_run.ledger]) == [
            "A",
            "B",
        ]
        assert bool(pending_tickets) == (state == "waiting")
    for crashed_run in (last_run_by_state["waiting"], last_run_by_state["honoured"]):
        crashed_run("forget", RETRAIN)
        assert crashed_run.model == trained.model and len(crashed_run.ledger) == 2


@pytest.mark.integration
def test_queue_respects_the_privacy_budget(run, data):
    run.train(*data, "privacy.epsilon=8", "+model.hidden=[8]")
    submit_request(run, "A", "request.clients=[east]")
    spent_epsilon = run.manifest["epsilon"]
    run("train", "train.rounds=6", "privacy.reserve=0")
    assert (
        run.manifest["epsilon"]["east"] == spent_epsilon["east"] < run.manifest["epsilon"]["west"]
    )
    submit_request(run, "B", run.write_samples("west,r1"))
    submit_request(run, "C", run.write_samples("west,r9999"))
    # The budget covers a few rounds for B, but not the retraining that A needs.
    run("forget").assert_error("request-exceeds-budget")
    assert get_request_states(run) == {"A": "set aside", "B": "honoured", "C": "set aside"}


def test_regression_run_queues_clients_and_rejects_classes():
    clients = {name: (x := make_blobs(100, seed)[0], x.sum(1)) for seed, name in enumerate("abc")}
    run = fedunlearn.Run(clients=clients, task="regression")
    run.train(rounds=2)
    with pytest.raises(fedunlearn.InputError, match=r"request\.classes"):
        run.submit(classes=[0])
    run.submit(clients=["a"])
    run.train(rounds=3)
    run.forget(method="retrain", accept=True)
    assert list(run.status().clients.state) == ["forgotten", "active", "active"]


@pytest.mark.integration
def test_documented_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs/requests.md").read_text()
    for line in re.findall(r"(?m)^fedunlearn (.*)", page):
        run_command(*line.split())
    expected = {"DPO-17": "honoured", "DPO-18": "honoured", "CONSENT-4": "admitted"}
    assert get_request_states(Run(tmp_path / "runs/weekly")) == expected
