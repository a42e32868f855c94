"""The manual's commands, snippets and examples run, and its links and settings are complete."""

import re
import runpy
import shlex
import shutil
import subprocess
from dataclasses import asdict, fields
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from huggingface_hub import constants, hf_hub_download

from fedunlearn.commands.cli import deploy
from fedunlearn.commands.cli.receipt_commands import RECEIPT_COMMANDS
from fedunlearn.core.config.method_registry import get_method_classes
from fedunlearn.core.config.schema import Config
from fedunlearn.core.config.stored_settings import flatten_settings
from tests.federations import run_command

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "clients/README.md",
    ROOT / "server/README.md",
    *sorted((ROOT / "docs").glob("*.md")),
]


def format_page_id(page):
    return str(page.relative_to(ROOT))


def extract_code_blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text())


def extract_commands(page):
    lines = "".join(extract_code_blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True) for line in lines]


def extract_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def examples_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples", tmp_path / "examples"))
    monkeypatch.syspath_prepend(".")


@pytest.mark.integration
@pytest.mark.parametrize(
    "name", ["data", "models", "python", "salsa", "experiments", "convex-models"]
)
def test_page_commands_and_snippets_run(name, examples_directory):
    page = ROOT / "docs" / f"{name}.md"
    # The commands in salsa.md need downloads and long training.
    for program, *arguments in [] if name == "salsa" else extract_commands(page):
        if program == "python":
            runpy.run_path(*arguments, run_name="__main__")
        else:
            assert "Report:" in run_command(*arguments).text
    for snippet in extract_code_blocks(page, "python"):
        exec(snippet, {})


@pytest.mark.integration
def test_tutorial_leads_from_withdrawal_to_verified_export(examples_directory):
    page, outputs = ROOT / "docs/tutorial.md", {}
    for program, *arguments in extract_commands(page):
        if program == "fedunlearn":
            outputs[arguments[0]] = run_command(*arguments).text
        elif program == "python":
            runpy.run_path(*arguments, run_name="__main__")
        else:
            subprocess.run([program, *arguments], check=True)
    scope = {}
    for snippet in extract_code_blocks(page, "python"):
        exec(snippet, scope)
    facts = scope["verified"].records[0].predicate
    assert (facts["people"], facts["rows"], facts["removal"]) == (1, 4, "exact")
    assert not [path for path in Path("evidence").iterdir() if "P0712" in path.read_text()]
    assert "DPO-17" in outputs["status"] and "DPO-17" in outputs["verify"]
    expected = pd.read_csv("predictions.csv")[["home", "intensive", "ward"]]
    np.testing.assert_allclose(scope["probabilities"], expected, atol=1e-5)


@pytest.mark.integration
def test_notebook_example_keeps_test_accuracy(examples_directory):
    table = runpy.run_path("notebook.py")["result"].table
    assert table.retain_test_accuracy["auto"] > 90


# Each predicate takes the globals of a finished script in examples/tasks.
TASK_EXAMPLE_PREDICATES = {
    "class_weights": lambda scope: scope["result"].table.retain_test_balanced_accuracy.min() > 75,
    "regression": lambda scope: scope["result"].table.retain_test_rmse.max() < 48,
    "multilabel": lambda scope: scope["result"].table.retain_test_f1.min() > 70,
    "survival": lambda scope: scope["result"].table.retain_test_c_index.min() > 0.65,
    "segmentation": lambda scope: scope["result"].table.retain_test_dice.min() > 85,
    "custom_loss": lambda scope: scope["result"].table.retain_test_loss.max() < 1.4,
    "language": lambda scope: scope["after"] > 1.5 * scope["before"],
}


@pytest.mark.integration
@pytest.mark.parametrize("name", TASK_EXAMPLE_PREDICATES)
def test_task_example_reaches_expected_metric(name, examples_directory):
    assert TASK_EXAMPLE_PREDICATES[name](runpy.run_path(f"tasks/{name}.py"))


@pytest.mark.integration
def test_pretrained_example_forgets_class_and_keeps_backbone(examples_directory, monkeypatch):
    # The environment may ask for a timeout of years, which overflows in the hub's HTTP client.
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", min(constants.HF_HUB_ETAG_TIMEOUT, 3600))
    try:
        hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except OSError:
        pytest.skip("the weights cannot be downloaded")
    scope = runpy.run_path("pretrained.py")
    table, before, after = scope["result"].table, scope["model"], scope["run"].model
    assert table.forget_accuracy["auto"] <= 1 and table.retain_test_accuracy["auto"] > 80
    assert torch.equal(before.conv1.weight, after.conv1.weight)


@pytest.mark.parametrize("page", PAGES, ids=format_page_id)
def test_linked_files_and_headings_exist(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in extract_anchors(target)


def test_architecture_page_names_existing_modules():
    paths = re.findall(r"`(\w+/[\w/]+\.py)`(?!\])", (ROOT / "docs/architecture.md").read_text())
    assert paths
    assert not [path for path in paths if not (ROOT / "fedunlearn" / path).exists()]


@pytest.mark.integration
@pytest.mark.parametrize("page", list(filter(extract_commands, PAGES)), ids=format_page_id)
def test_documented_commands_parse(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for program, *arguments in extract_commands(page):
        if program == "fedunlearn" and arguments[0] == "deploy":
            assert deploy.build_parser().parse_args(arguments[1:]).action
        elif program == "fedunlearn" and arguments[0] in RECEIPT_COMMANDS:
            assert run_command(*arguments, "--cfg").text
        elif program == "fedunlearn":
            assert "train:" in run_command(*arguments, "--cfg").text


def test_every_setting_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    keys = [
        *flatten_settings(asdict(Config())),
        *(
            setting.name
            for method_class in get_method_classes().values()
            if not method_class.runs_user_code()
            for setting in fields(method_class)
        ),
    ]
    names = {key.rpartition(".")[2] for key in keys} - {"name"}
    assert not [name for name in names if not re.search(rf"[`.]{name}[`=]", text)]
