"""The report and the tables of real commands escape user-supplied text."""

import csv
import re

import pytest

from tests.federations import select_custom_model, write_clients
from tests.reporting.charts import parse_chart_texts

pytestmark = pytest.mark.integration

CLIENT_NAMES = ("<script>", "=1+1", "[red]$x^$")
FAST_SETTINGS = "engine=inline", "train.rounds=1", "audit.relapse_rounds=0"


@pytest.mark.charts
def test_report_escapes_client_names_and_has_no_external_resource(run, tmp_path):
    data = write_clients(tmp_path, (*CLIENT_NAMES, "plain"))
    settings = *data, *select_custom_model("build_mlp"), *FAST_SETTINGS, "methods=[reset]"
    run("compare", "request.clients=['<script>']", *settings)
    html = (run.path / "report.html").read_text()
    assert "<script" not in html and "client &lt;script&gt;" in html
    assert not re.search(r"https?:|href=", html)
    assert html.index("passed the audit") < html.index("side by side") < html.index("Charts")
    charts = dict(parse_chart_texts(html))
    assert set(CLIENT_NAMES[1:]) <= charts["Holdout accuracy by client"]
    assert {
        "Weights selected, by layer",
        "ROC curve of the hard-example attack",
        "Loss by round",
    } <= charts.keys()


def test_sweep_writes_no_csv_formula_and_prints_no_markup(run, tmp_path):
    data = write_clients(tmp_path, CLIENT_NAMES)
    sweep = "-m", "request.clients=['=1+1'],['[red]$x^$']", "+model.fault_file='=2+2','@x'"
    settings = *data, *select_custom_model("RowTrackingModel"), *FAST_SETTINGS, "methods=[retrain]"
    assert "client [red]$x^$" in run("compare", *sweep, *settings).text
    cells = {
        cell
        for path in run.path.rglob("*.csv")
        for row in csv.reader(path.read_text().splitlines())
        for cell in row
    }
    assert "client =1+1" in cells and any("=2+2" in cell for cell in cells)
    assert not [cell for cell in cells if cell.startswith(("=", "+", "@"))]
