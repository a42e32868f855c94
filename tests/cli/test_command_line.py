"""Argument parsing, config composition, sweeps and startup time of the command line."""

import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from omegaconf import OmegaConf
from scipy.stats import ttest_1samp

from fedunlearn.commands.cli.arguments import COMMANDS
from fedunlearn.commands.cli.main import main
from tests.federations import run_command, select_custom_model

CONFIG_DIRECTORY = Path(__file__).parents[2] / "conf"


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ("frget", "nearest is 'forget'"),
        ("run train.roudns=3", "nearest is 'train.rounds'"),
        ("run +train.roudns=3", "nearest is 'train.rounds'"),
        ("run method=rest", "nearest is 'reset'"),
        ("run data=cifar_10", "nearest is 'cifar10'"),
        ("run method=reset method.alpha=0", "method.alpha=0: must be greater than 0"),
        ("run method=reset method.alpha=1.5", "method.alpha=1.5: must be less than or equal to 1"),
        ("run method=reset method.alpha=nan", "method.alpha"),
        ("run method=finetune method.alpha=0.5", "Unknown setting of finetune 'alpha'"),
        ("run train.rounds=many", "train.rounds=many"),
        ("run train.schedule=cosin", "nearest is 'cosine'"),
        ("run seed=0,1", "sweep-needs-multirun"),
        ("run request.clients=[a", "override-syntax"),
        ("run request.classes=[12]", "nearest is 9"),
        ("run request.clients=[10]", "Unknown client '10'"),
        ("run model=custom", "model._target_"),
        ("run model=custom model._target_=no.such.thing", "No module named"),
        ("run +model.hiden=[3]", "hiden"),
        ("run data=files", "data.path"),
        ("run engine.workers=9999", "too-few-cpus"),
        ("run partition.clients=100", "privacy.min_samples=32"),
        ("compare methods=[reset,sdd]", "nearest is 'ssd'"),
        ("compare +settings.reset.alpha=[0.5,2]", "settings.reset.alpha=2"),
        ("train", "directory-required"),
        ("forget dir=nowhere request.classes=[1]", "run-not-found"),
    ],
)
def test_invalid_input_exits_with_2_and_writes_no_file(
    arguments, expected_text, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert expected_text in run_command(*arguments.split(), expect=2).text
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize("name", COMMANDS)
def test_help_examples_are_valid(name, capsys):
    with pytest.raises(SystemExit):
        main([name, "--help"])
    examples = capsys.readouterr().out.partition("examples:")[2].partition("exit codes")[0]
    for line in examples.strip().splitlines():
        assert "train:" in run_command(*line.split()[1:], "--cfg").text


@pytest.mark.integration
def test_stderr_contains_only_progress(tmp_path):
    """It has no warning from a library, and no output from the interpreter's shutdown."""
    arguments = ["run", f"dir={tmp_path}", "train.rounds=2", "partition.clients=3", "accept=true"]
    process = subprocess.run(
        [sys.executable, "-m", "fedunlearn", *arguments], capture_output=True, text=True, check=True
    )
    progress_lines = process.stderr.splitlines()
    assert progress_lines and all(line.endswith(" ...") for line in progress_lines), process.stderr


@pytest.mark.integration
def test_config_error_imports_no_heavy_library():
    script = """
import sys
from fedunlearn.commands.cli.main import main
assert main(["run", "seed=x"]) == 2
print(*sys.modules)
"""
    loaded_modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "hydra" in loaded_modules and not {"torch", "flwr", "ray", "pandas"} & set(
        loaded_modules
    )


@pytest.mark.parametrize("name", ["class", "backdoor", "client", "samples"])
def test_standard_experiments_compose(name):
    text = run_command("run", f"experiment={name}", "--config-dir", CONFIG_DIRECTORY, "--cfg").text
    config = OmegaConf.create(text)
    assert (config.data.name, config.data.limit, config.model.name) == (
        "fashion_mnist",
        20000,
        "cnn",
    )
    assert config.partition.name == ("dirichlet" if name in ("class", "client") else "iid")
    assert any(config.request.values())


@pytest.mark.integration
def test_sweep_summary_has_means_and_confidence_intervals(run, data):
    sweep = "-m", "seed=0,1,2", "method=reset", "method.alpha=0.2,0.6", "audit.relapse_rounds=0"
    run(
        "compare",
        *sweep,
        *data,
        *select_custom_model("build_mlp"),
        "engine=inline",
        "train.rounds=2",
        "request.classes=[1]",
    )
    assert sorted(path.name for path in run.path.glob("seed*")) == ["seed=0", "seed=1", "seed=2"]
    rows, means = (
        pd.read_csv(run.path / name).query("name == 'reset' and `method.alpha` == 0.6")
        for name in ("sweep.csv", "summary.csv")
    )
    low, high = ttest_1samp(rows.retain_test_accuracy, 0).confidence_interval()
    assert rows.seed.tolist() == [0, 1, 2]
    assert means.retain_test_accuracy.item() == pytest.approx((low + high) / 2)
    assert means.retain_test_accuracy_ci.item() == pytest.approx((high - low) / 2)


@pytest.mark.integration
def test_queue_commands_import_no_heavy_library(tmp_path):
    run_command("train", f"dir={tmp_path}", "train.rounds=1", "partition.clients=3")
    run_command("forget", f"dir={tmp_path}", "request.clients=[1]", "method=retrain", "accept=true")
    (tmp_path / "ids.csv").write_text("client,id\n2,5\n")
    script = """
import sys
from fedunlearn.commands.cli.main import main
run, samples = sys.argv[1:]
assert main(["submit", run, samples, "request.ticket=a"]) == 0
assert main(["status", run]) == main(["cancel", run, "request.ticket=a"]) == 0
print(*sys.modules)
"""
    arguments = f"dir={tmp_path}", f"request.samples={tmp_path / 'ids.csv'}"
    text = subprocess.check_output([sys.executable, "-c", script, *arguments], text=True)
    assert "1 waiting, 1 honoured" in text and "Ticket a is cancelled" in text
    assert not {"torch", "flwr", "ray", "pandas"} & set(text.split())
