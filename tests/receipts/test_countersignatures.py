"""Real clients countersign a request, with replies that they send anyway."""

import json
from dataclasses import replace

import pytest
from flwr.app import Context, RecordDict

import fedunlearn
from fedunlearn.core import signing
from fedunlearn.federation.client import countersigning
from fedunlearn.runtime.engines.inline import InlineGrid
from fedunlearn.storage.signing_keys import get_default_key_path
from tests.federations import CLIENT_NAMES, write_clients

pytestmark = pytest.mark.integration


class NodeGrid(InlineGrid):
    """A grid of nodes that each have their own file and state directory, as in a deployment."""

    def __init__(self, directory):
        super().__init__({}, 60)
        self.node_app = fedunlearn.client_app(fedunlearn.node_rows)
        self.configs = {
            index + 10: {
                "data": str(directory / f"clients/{name}.npz"),
                "state": str(directory / f"state/{name}"),
            }
            for index, name in enumerate(CLIENT_NAMES)
        }

    def get_node_ids(self):
        return list(self.configs)

    def pull_messages(self, message_ids):
        message = self.queue.pop(next(iter(message_ids)))
        node = message.metadata.dst_node_id
        return [self.node_app(message, Context(0, node, self.configs[node], RecordDict(), {}))]


def train_run(directory, **settings):
    write_clients(directory, rows=120)
    model, grid = {"name": "mlp", "hidden": [4]}, NodeGrid(directory)
    run = fedunlearn.Run(model, dir=directory / "run", data="files", nodes=3, grid=grid, **settings)
    run.train(rounds=1)
    return run


def verify_first_receipt(run, **options):
    paths = run.dir / "receipt-1.json", run.dir / "receipt-key.pub"
    return fedunlearn.verify_receipt(*paths, **options).records[0]


def test_all_clients_countersign_the_same_claim_under_secure_aggregation(tmp_path):
    run = train_run(tmp_path, privacy={"secure": True})
    run.forget(samples={"east": ["r101"]}, method="retrain", accept=True)
    client_keys = tmp_path / "clients.pem"
    key_files = list(tmp_path.glob("state/*/*.verifying-key"))
    client_keys.write_text("".join(path.read_text() for path in key_files))
    record = verify_first_receipt(run, client_keys=client_keys)
    assert len(key_files) == 3 and sorted(record.client_key_ids) == sorted(CLIENT_NAMES)
    claims = [
        signing.read_envelope(item["envelope"].encode())[0]["predicate"]
        for item in record.predicate["countersignatures"].values()
    ]
    assert len({claim.pop("excluded_from_training") for claim in claims}) == 3
    assert len({json.dumps(claim | {"client": ""}) for claim in claims}) == 1
    assert run.ledger.countersignature_request[0]["nonce"] not in str(record.statement)
    assert "3 countersigned" in (run.dir / "receipt-1.html").read_text()
    with pytest.raises(fedunlearn.VerificationError, match="countersignature-missing"):
        verify_first_receipt(run, client_keys=run.dir / "receipt-key.pub")

    # The coordinator's key cannot attribute one client's statement to another.
    countersignatures = record.predicate["countersignatures"]
    countersignatures["east"] = countersignatures["west"]
    signer = signing.read_signer(get_default_key_path())
    record.path.write_bytes(signing.sign_statement(record.statement, signer))
    with pytest.raises(fedunlearn.VerificationError, match="invalid-countersignature"):
        verify_first_receipt(run)


def test_damaged_key_or_invalid_countersignature_blocks_nothing(tmp_path, monkeypatch):
    run, create_countersignature = train_run(tmp_path), countersigning.create_countersignature

    def sign_other_request_at_west(request, client, *arguments):
        request = replace(request, number=9) if client == "west" else request
        return create_countersignature(request, client, *arguments)

    monkeypatch.setattr(countersigning, "create_countersignature", sign_other_request_at_west)
    (answers_path,) = tmp_path.glob("state/east/*.answers")
    answers_path.with_suffix(".signing-key").write_text("damaged")
    run.forget(samples={"east": ["r101"]}, method="retrain", accept=True)
    assert list(verify_first_receipt(run).client_key_ids) == ["north"]
