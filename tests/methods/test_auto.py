"""`method=auto`: which method it selects, and what that may cost."""

import pytest

from fedunlearn.federation.server import muon_training
from fedunlearn.unlearning.methods import fast_retrain
from tests.federations import Run, select_custom_model, write_noisy_clients

pytestmark = pytest.mark.integration

FORGET_EAST = "forget", "request.clients=[east]"
UTILITY_CHECKS = {"utility", "worst_client", "worst_class", "discrimination", "log_loss"}


@pytest.fixture
def long_run(copy_trained_run):
    """A run of 20 rounds, which `fast_retrain` replaces with 6."""
    return copy_trained_run(*select_custom_model("build_mlp"), "train.rounds=20")


def get_outcome(run):
    entry = run.ledger[-1]
    return entry["details"]["selected"], entry["removal"], entry["cost"]["rounds"]


@pytest.mark.parametrize("selection", ["request.clients=[east]", "request.classes=[1]"])
def test_default_is_exact_with_one_round_trip_for_the_utility_checks(long_run, selection):
    long_run("forget", selection)
    (entry,) = long_run.ledger
    assert get_outcome(long_run) == ("fast_retrain", "exact", 6)
    assert entry["method"] == "auto" and entry["cost"]["round_trips"] == 7
    assert {check["name"] for check in entry["checks"]} == UTILITY_CHECKS
    assert long_run.results["auto"]["metrics"]["marks_z"] is None
    assert "inconclusive" not in long_run("audit").text
    (audited,) = long_run.results.values()
    assert abs(audited["metrics"]["marks_z"]) < 3


def test_very_short_run_is_retrained_with_its_own_optimizer(trained, tmp_path):
    reference = trained.copy_to(tmp_path / "reference")
    trained(*FORGET_EAST)
    reference(*FORGET_EAST, "method=retrain")
    assert get_outcome(trained) == ("retrain", "exact", 4) and trained.model == reference.model


def test_settings_of_shrink_relearn_are_accepted_with_a_note(long_run):
    result = long_run(*FORGET_EAST, "method.directions=0.1", "method.thorough=true")
    assert get_outcome(long_run)[1] == "exact" and "method=shrink_relearn" in result.text


def test_exact_method_runs_if_the_budget_fits_no_method(long_run):
    long_run(*FORGET_EAST, "method.budget=0.01")
    assert get_outcome(long_run) == ("fast_retrain", "exact", 6)


def test_unverified_result_needs_a_budget_that_rules_out_exact_methods(long_run):
    request = "forget", long_run.write_samples("east,r1"), "method.budget=0.2"
    result = long_run(*request, "method.long_rounds=1", "method.factor_rows=50")
    assert get_outcome(long_run) == ("shrink_relearn", "unverified", 1)
    assert "Unlearned" not in result.text


def test_unavailable_forget_data_overrides_the_budget(long_run, tmp_path):
    (tmp_path / "clients/east.npz").unlink()
    long_run(*FORGET_EAST, "method.budget=0.2", "method.long_rounds=1")
    assert get_outcome(long_run) == ("fast_retrain", "exact", 6)


def test_budget_limits_the_further_cycles(long_run, monkeypatch):
    monkeypatch.setattr(muon_training, "PEAK_LR", 0.001)
    long_run(*FORGET_EAST, "method.budget=0.6", "accept=true")
    assert get_outcome(long_run) == ("fast_retrain", "exact", 12)


@pytest.mark.parametrize(("peak_lr", "cause"), [(1e-12, "did not fit"), (1e30, "diverged")])
def test_failure_of_muon_falls_back_within_the_budget(long_run, monkeypatch, peak_lr, cause):
    monkeypatch.setattr(muon_training, "PEAK_LR", peak_lr)
    monkeypatch.setattr(muon_training, "MAX_STEP_MULTIPLES", {})
    long_run(*FORGET_EAST)
    selected, removal, round_count = get_outcome(long_run)
    assert (selected, removal) == ("retrain", "exact") and round_count <= 1.2 * 20
    assert cause in long_run.ledger[0]["details"]["steps"][-1]
    assert long_run.results["auto"]["metrics"]["retain_test_accuracy"] > 90


def test_cheap_approximation_is_committed_only_if_the_watermarks_confirm_it(tmp_path, monkeypatch):
    template = Run(tmp_path / "run")
    template.train(*write_noisy_clients(tmp_path))
    # As for a very long training, exact removal costs over twice as much as two attempts.
    monkeypatch.setattr(fast_retrain.FastRetrain, "plan_round_count", lambda self, job: 30)
    cheap = "method.few_rows=0", "method.long_rounds=3", "method.budget=2"
    confirmed, untestable, unconfirmed = (template.copy_to(tmp_path / name) for name in "abc")
    confirmed(*FORGET_EAST, *cheap)
    assert get_outcome(confirmed)[:2] == ("shrink_relearn", "tested")
    untestable("forget", untestable.write_samples("east,0"), *cheap)
    assert get_outcome(untestable) == ("retrain", "exact", 30)
    unconfirmed(*FORGET_EAST, *cheap, "method.shrinkings=0", "method.directions=1e6")
    assert get_outcome(unconfirmed) == ("retrain", "exact", 6 + 3 + 30)
