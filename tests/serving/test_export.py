"""The command `export`: ONNX Runtime must match `Run.predict`."""

import json
import shutil
import sys
from hashlib import sha256

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch
from torch import nn

import fedunlearn
from fedunlearn.core.errors import FedUnlearnError
from fedunlearn.data.cells import compute_category_code
from tests.federations import run_command
from tests.serving.models import TokenClassifier, make_token_items
from tests.serving.tables import make_table

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def exported_path(table_run, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.onnx"
    run_command("export", f"dir={table_run.dir}", f"output={path}")
    return path


def run_onnx(path, columns):
    session, onnx_inputs = onnxruntime.InferenceSession(path), {}
    for entry in session.get_inputs():
        dtype = {"tensor(float)": np.float32, "tensor(string)": object}.get(entry.type)
        onnx_inputs[entry.name] = np.asarray(columns[entry.name], dtype)
    return session.run(None, onnx_inputs)[0]


def test_raw_columns_match_predict(table_run, exported_path):
    table = make_table(50, 9).astype({"grade": str})
    table.loc[:5, "ward"] = [" INTENSIVE  care", "Ge\u0301ne\u0301tique", "new", None, "", "NA"]
    table.loc[6:8, "grade"] = ["2.0", "7", "02"]
    table.loc[9:12, "admitted"] = ["2024-02-29T13:45:10", "2023-12-31 06:00", None, "1969-07-20"]
    table.loc[13, "age"] = 1e9
    expected = table_run.predict(table)
    np.testing.assert_allclose(run_onnx(exported_path, table), expected, atol=1e-5)
    np.testing.assert_allclose(run_onnx(exported_path, table[3:4]), expected[3:4], atol=1e-5)
    with pytest.raises(Exception, match="require_iso_8601_dates"):
        run_onnx(exported_path, table.assign(admitted="01/02/2024"))


def test_category_codes_match_hashlib(exported_path):
    model = onnx.load(exported_path)
    node = onnx.helper.make_node("compute_category_codes", ["t"], ["c"], domain="fedunlearn")
    text = onnx.helper.make_tensor_value_info("t", onnx.TensorProto.STRING, [None])
    codes = onnx.helper.make_tensor_value_info("c", onnx.TensorProto.FLOAT, [None])
    model.graph.CopyFrom(onnx.helper.make_graph([node], "codes", [text], [codes]))
    generator, alphabet = np.random.default_rng(0), list("aZ09 \t.,-ßéΣЖ東😀\uff21\u00a0")
    texts = ["".join(generator.choice(alphabet, length)) for length in range(200)]
    texts += ["x" * 127, "x" * 128, "x" * 129, "-3,00", "1.50"]
    actual = run_onnx(model.SerializeToString(), {"t": texts})
    assert actual.tolist() == list(map(compute_category_code, texts))


def test_export_holds_no_forgotten_category_and_no_path(table_run, exported_path):
    content = exported_path.read_bytes()

    def has_category(name):
        return np.float32(compute_category_code(name)).tobytes() in content

    assert has_category("Surgery") and not has_category("Isolation")
    assert b"isolation" not in content.lower() and b".py" not in content


def test_export_is_traced_to_the_receipt(table_run, exported_path, tmp_path):
    metadata = {entry.key: entry.value for entry in onnx.load(exported_path).metadata_props}
    assert json.loads(metadata["columns"]) == ["=long", "short"]
    weights = (table_run.dir / "model.safetensors").read_bytes()
    assert metadata["weights_sha256"] == sha256(weights).hexdigest()
    shutil.copytree(exported_path.parent, tmp_path, dirs_exist_ok=True)
    arguments = [f"receipt={table_run.dir / 'receipt-1.json'}", f"weights={tmp_path}/model.onnx"]
    arguments.append(f"public_key={table_run.dir / 'receipt-key.pub'}")
    run_command("verify", *arguments)
    (tmp_path / "model.onnx").write_bytes(exported_path.read_bytes() + b"\0")
    run_command("verify", *arguments, expect=3)


@pytest.mark.parametrize(
    ("task", "label", "model"),
    [
        ("classification", "event", "random_features"),
        ("regression", "stay", "random_features"),
        ("multilabel", ["event", "is_old"], "mlp"),
        ("survival", ["stay", "event"], "linear"),
    ],
)
def test_table_tasks_match_predict(tmp_path, task, label, model):
    x = np.random.default_rng(0).normal(size=(200, 2))
    targets = {"stay": np.exp(x[:, 0] / 2), "event": x.sum(1) > -1, "is_old": x[:, 1] > 0}
    table = pd.DataFrame({"predictions": x[:, 0], "x": x[:, 1]})
    clients = {"a": table.assign(**{name: targets[name] * 1.0 for name in np.atleast_1d(label)})}
    run = fedunlearn.Run(model, clients, task=task, data={"label": label})
    run.train(rounds=2)
    run.export(tmp_path / "m.onnx")
    np.testing.assert_allclose(run_onnx(tmp_path / "m.onnx", table), run.predict(table), atol=1e-5)


def test_image_model_matches_predict(tmp_path):
    x = np.random.default_rng(0).random((64, 1, 8, 8), np.float32)
    run = fedunlearn.Run("cnn_bn", {"a": (x, np.arange(64) % 3)})
    run.train(rounds=1)
    run.export(tmp_path / "m.onnx")
    np.testing.assert_allclose(run_onnx(tmp_path / "m.onnx", {"x": x}), run.predict(x), atol=1e-5)


def test_sequence_model_takes_any_length(tmp_path):
    run = fedunlearn.Run(TokenClassifier(), {"a": make_token_items(60)})
    run.train(rounds=1)
    run.export(tmp_path / "m.onnx")
    tokens = np.random.default_rng(1).integers(1, 12, (2, 20))
    inputs = {"input_ids": tokens, "attention_mask": (np.arange(20) < [[20], [3]]).astype(int)}
    np.testing.assert_allclose(
        run_onnx(tmp_path / "m.onnx", inputs), run.predict(inputs), atol=1e-5
    )


def test_graph_that_differs_from_the_model_is_not_written(tmp_path):
    class DiffersWhenExported(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (5 if torch.compiler.is_exporting() else 1)

    run = fedunlearn.Run(
        DiffersWhenExported(2, 2), {"a": (torch.rand(64, 2), torch.arange(64) % 2)}
    )
    run.train(rounds=1)
    with pytest.raises(FedUnlearnError, match="export-failed"):
        run.export(tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_missing_extra_is_named(table_run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    result = run_command("export", f"dir={table_run.dir}", f"output={tmp_path}/m.onnx", expect=2)
    assert "fedunlearn[onnx]" in result.text
