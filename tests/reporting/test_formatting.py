"""The units, labels and escaping of values in tables."""

import csv
import re

import pandas as pd
import pytest

from fedunlearn.commands.cli.terminal import print_results
from fedunlearn.core.check_results import evaluate_threshold
from fedunlearn.core.intervals import Interval
from fedunlearn.core.results import Cost, ModelResult, Results
from fedunlearn.reporting.markup import to_latex, to_markdown
from fedunlearn.reporting.result_files import render_report
from fedunlearn.reporting.table import to_csv


@pytest.mark.parametrize(
    ("name", "unit", "expected"),
    [
        ("utility", "percent", "3.0%"),
        ("utility", "points of Dice", "3.0 points of Dice"),
        ("marks", "points", "3.0"),
    ],
)
def test_check_is_formatted_in_its_unit(name, unit, expected):
    check = evaluate_threshold(name, "Title", Interval(3, 2, 4), (None, 3), 5, unit=unit)
    assert check.formatted_limit == f"at most {expected}"
    assert check.formatted_value.startswith(f"{expected} (")


@pytest.mark.parametrize(
    ("score", "key", "label", "expected", "direction"),
    [
        ("balanced accuracy", "balanced_accuracy", "Test balanced accuracy (%)", "12.3", "Higher"),
        ("F1", "f1", "Test F1 (%)", "12.3", "Higher"),
        ("Dice", "dice", "Test Dice (%)", "12.3", "Higher"),
        pytest.param(
            *("RMSE", "rmse", "Test RMSE", "12.34", "Lower"),
            marks=[pytest.mark.charts, pytest.mark.integration],
        ),
        ("perplexity", "perplexity", "Test perplexity", "12.34", "Lower"),
        ("loss", "loss", "Test loss", "12.34", "Lower"),
    ],
)
def test_each_score_has_its_label_and_format(score, key, label, expected, direction, capsys):
    metrics = {f"retain_test_{key}": 12.341, f"forget_train_{key}": 20.0, "marks_z": None}
    models = [
        ModelResult(name="original"),
        ModelResult(name="auto", metrics=metrics, cost=Cost(seconds=1), by_client={"a": 1}),
        ModelResult(name="retrained", metrics=metrics, cost=Cost(seconds=9)),
    ]
    results = Results(command="compare", headline="Done.", models=models, score=score)
    print_results(results)
    output, html = capsys.readouterr().out, render_report(results)
    assert set(label.split()) <= set(output.split()) and f" {expected} " in output
    assert f">{label}</th><td></td><td>{expected}</td>" in html
    assert f"{direction} is better" in html
    assert not re.search(r"(?i)(?<!balanced )accuracy", html)
    assert score != "RMSE" or "Forgetting against cost: Forget RMSE" in html


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1+2", "@SUM(A1)", "\t=1"])
def test_csv_quotes_spreadsheet_formulas(text):
    content = to_csv(pd.DataFrame({"name": [text], "value": [-1.5]})).decode()
    assert list(csv.reader(content.splitlines()))[1] == [f"'{text}", "-1.5"]


@pytest.mark.parametrize(
    ("text", "markdown", "latex"),
    [
        ("a|b\nc", r"a\|b c", r"a\textbar{}b c"),
        ("<i>*x*", r"\<i\>\*x\*", r"\textless{}i\textgreater{}{*}x{*}"),
        ("[a](b)", r"\[a\](b)", "{[}a{]}(b)"),
        (r"\input{x}", r"\\input{x}", r"\textbackslash{}input\{x\}"),
        ("5% & $a_b#--", r"5% \& \$a\_b#--", r"5\% \& \$a\_b\#-{}-"),
    ],
)
def test_markdown_and_latex_escape_text(text, markdown, latex):
    rows = pd.DataFrame({"name": [text], "marks_z": [-1.5]})
    assert f"| {markdown} | -1.5 |" in to_markdown(rows, ["name"]).decode().splitlines()
    assert rf"{latex} & $-$1.5 \\" in to_latex(rows, ["name"]).decode().splitlines()
