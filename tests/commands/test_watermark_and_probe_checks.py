"""The watermark and probe checks, which need no retrained model, through the commands."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn

import fedunlearn
from fedunlearn.core.config.schema import BackdoorConfig, DataConfig, PartitionConfig
from fedunlearn.data.simulated import load_built_in
from fedunlearn.numerics.training.watermarks import Watermarker
from tests.federations import Run, rewrite_npz, write_noisy_clients

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def template_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("watermarked")
    run = Run(directory / "run")
    with patch("fedunlearn.reporting.result_files.draw_charts", return_value=[]):
        run.train(*write_noisy_clients(directory))
    return run


@pytest.fixture
def watermarked_run(template_run, tmp_path):
    return template_run.copy_to(tmp_path / "run")


def get_check(checks, name="marks"):
    return next(check for check in checks if check["name"] == name)


@pytest.mark.parametrize("method", ["finetune", "salsa", "reset"])
def test_watermark_check_fails_if_method_leaves_client_rows(watermarked_run, method):
    watermarked_run("forget", "request.clients=[east]", f"method={method}", expect=3)
    assert get_check(watermarked_run.results[method]["checks"])["status"] == "fail"


def test_watermark_check_passes_and_bounds_the_remainder_after_removal(watermarked_run):
    watermarked_run("forget", "request.clients=[east]", "method=shrink_relearn")
    check = get_check(watermarked_run.ledger[0]["checks"])
    assert check["status"] == "pass" and "may remain" in check["note"]
    assert watermarked_run.ledger[0]["removal"] == "tested"
    watermarked_run("audit")
    assert (
        get_check(watermarked_run.results["request 1: client east"]["checks"])["value"]
        == check["value"]
    )


def test_watermark_check_fails_on_overshoot_past_retraining(watermarked_run, tmp_path):
    negated_run, apply_watermarks = Run(tmp_path / "negated"), Watermarker.apply_watermarks

    def apply_negated_watermarks(self, x, keys, sign=1):
        return apply_watermarks(self, x, keys, -sign)

    with patch.object(Watermarker, "apply_watermarks", apply_negated_watermarks):
        negated_run.train(*write_noisy_clients(tmp_path))
    overshot_weights = fedunlearn.load_model(negated_run.path).state_dict()
    with pytest.raises(fedunlearn.Refused) as error_info:
        fedunlearn.Run(dir=watermarked_run.path).forget(
            clients=["east"], method=lambda job: overshot_weights
        )
    check = error_info.value.result.checks.set_index("name").loc["marks"]
    assert check.status == "fail" and check.value < 0 and "pushed past" in check.note


def test_suppressed_class_logit_fails_watermark_check_without_blocking(watermarked_run):
    def suppress_class_3(job):
        *_, weight, bias = job.weights.values()
        weight[3], bias[3] = 0, -100
        return job.weights

    result = fedunlearn.Run(dir=watermarked_run.path).forget(classes=[3], method=suppress_class_3)
    assert (
        get_check(watermarked_run.ledger[0]["checks"])["status"] == "fail"
        and not watermarked_run.ledger[0]["accepted"]
    )
    for text in (result.details.headline, watermarked_run.read_receipt(1)):
        assert "has gone, but its rows have not" in text
    assert "its rows have not" in watermarked_run("audit").text


def test_small_requests_are_checked_cumulatively(watermarked_run):
    for number in range(40):
        request = watermarked_run.write_samples(
            *(f"west,{n}" for n in range(9 * number, 9 * number + 9))
        )
        if watermarked_run("forget", request, "method=salsa", expect=None).exit_code:
            break
    check = get_check(watermarked_run.results["salsa"]["checks"])
    assert (
        check["status"] == "fail" and f"pooled over {number + 1}" in check["title"] and number > 1
    )


def test_watermark_check_is_omitted_without_watermarks(run, data):
    run.train(*data, "train.marks=0")
    run("forget", "request.clients=[east]", "method=finetune")
    assert "marks" not in {check["name"] for check in run.ledger[0]["checks"]}


def test_embedding_index_feature_is_never_watermarked():
    seen_indices = set()

    class EmbeddingModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.out = nn.Embedding(5, 30), nn.Linear(30, 2)

        def forward(self, x):
            seen_indices.update(x[:, 0].tolist() if self.training and len(x) > 2 else ())
            return self.out(self.table(x[:, 0].long()) + x[:, 1:])

    x = torch.cat([torch.randint(5, (200, 1)), torch.randn(200, 30)], 1)
    fedunlearn.Run(EmbeddingModel(), {"a": (x, x[:, 1] > 0)}).train(rounds=1)
    assert seen_indices == {0, 1, 2, 3, 4}


def test_probe_check_blocks_a_remaining_backdoor(run, tmp_path):
    backdoor = DataConfig(backdoor=BackdoorConfig(client="0", share=0.8))
    triggered_rows = load_built_in(backdoor, PartitionConfig(clients=2), 0).backdoor_test
    np.savez(tmp_path / "probe.npz", x=triggered_rows.x, y=triggered_rows.y)
    run.train(
        "data.backdoor.client=0",
        "data.backdoor.share=0.8",
        "partition.clients=2",
        "train.rounds=30",
    )
    request = "request.clients=[0]", f"checks.probe={tmp_path / 'probe.npz'}"

    def measure_backdoor_rate():
        return (fedunlearn.load_model(run.path)(triggered_rows.x).argmax(1) == 9).double().mean()

    assert measure_backdoor_rate() > 0.5
    run("forget", *request, "method=finetune", expect=3)
    assert get_check(run.results["finetune"]["checks"], "probe")["status"] == "fail"
    run("forget", *request, "method=retrain")
    assert measure_backdoor_rate() <= 0.02
    rewrite_npz(tmp_path / "probe.npz", lambda arrays: arrays | {"x": arrays["x"][..., 1:]})
    run("audit", request[1], expect=2).assert_error("input-shape-mismatch", "checks.probe")
