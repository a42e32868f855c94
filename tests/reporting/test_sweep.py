"""The report and the tables of a sweep."""

import re
from io import BytesIO
from statistics import stdev

import pandas as pd
import pytest

from fedunlearn.core.check_results import Check, Status
from fedunlearn.core.results import Cost, ModelResult, Results
from fedunlearn.reporting.sweep import Sweep
from fedunlearn.reporting.table import summarize_rows
from tests.federations import select_custom_model
from tests.reporting.charts import parse_chart_texts


@pytest.mark.integration
def test_sweep_writes_one_report_and_its_table_in_every_format(run, data):
    sweep = "-m", "seed=0,1", "methods=[reset]", "+settings.reset.alpha=[0.2,0.6]"
    fast_settings = (
        "engine=inline",
        "train.rounds=2",
        "audit.relapse_rounds=0",
        "audit.traces=false",
    )
    output = run(
        "compare",
        *sweep,
        *data,
        *select_custom_model("build_mlp"),
        *fast_settings,
        "request.classes=[1]",
    ).text
    assert f"Report of the sweep: {run.path / 'sweep.html'}" in output
    means = pd.read_csv(run.path / "summary.csv").set_index("name").loc["reset alpha=0.6"]
    expected = f"{means.retain_test_accuracy:.1f} ± {means.retain_test_accuracy_ci:.1f}"
    html, markdown, latex = (
        (run.path / name).read_text() for name in ("sweep.html", "summary.md", "summary.tex")
    )
    assert expected in html and not re.search(r"<script|https?:|href=", html)
    assert re.search(rf"(?m)^\| reset alpha=0.6 \| 2 \|.* {expected} \|", markdown)
    assert expected.replace("±", r"$\pm$") in latex
    chart_texts = dict(parse_chart_texts(html))["Forgetting against cost: Forget accuracy (%)"]
    assert {
        "reset alpha=0.2",
        "reset alpha=0.6",
        "retrained",
        "original",
        "Time (s)",
    } <= chart_texts


def make_job(swept, score, status=Status.PASS, error=None):
    fields = {
        "metrics": {"forget_train_accuracy": score},
        "cost": Cost(seconds=1),
        "audit": [Check(name="utility", title="Title", status=status, value=1, upper_limit=2)],
    }
    model = ModelResult(name="reset", error=error, **({} if error else fields))
    return swept, Results(command="compare", headline="", models=[model])


def test_headline_counts_only_candidates_that_pass_in_every_run():
    job_options = {"a": {}, "b": {"status": Status.INCONCLUSIVE}, "c": {"error": "<diverged>"}}
    sweep = Sweep(
        [
            make_job({"method.x": value, "seed": str(seed)}, 10 + seed, **(options if seed else {}))
            for value, options in job_options.items()
            for seed in range(2)
        ]
    )
    assert "1 of 3 candidates passed" in sweep.headline and "(reset method.x=a)" in sweep.headline
    assert sweep.means.audit.tolist() == ["2 pass", "1 pass, 1 inconclusive", "1 pass"]
    assert sweep.means.unfinished.tolist() == [0, 0, 1]
    assert "did not finish: &lt;diverged&gt;" in sweep.render_files()["sweep.html"].decode()


def test_std_tables_show_the_sample_standard_deviation():
    scores = [10.0, 12.0, 17.0]
    jobs = [make_job({"seed": str(seed)}, score) for seed, score in enumerate(scores)]
    files, expected = Sweep(jobs).render_files(), f"13.0 ± {stdev(scores):.1f}"
    means = pd.read_csv(BytesIO(files["summary.csv"]))
    assert means.forget_train_accuracy_std.item() == pytest.approx(stdev(scores))
    assert expected in files["summary-std.md"].decode()
    assert "standard deviation" in files["summary-std.md"].decode()
    assert expected.replace("±", r"$\pm$") in files["summary-std.tex"].decode()
    assert expected not in files["summary.md"].decode()
    assert "_std" not in files["summary.md"].decode().replace("\\", "")


def test_custom_metric_is_not_mistaken_for_a_standard_deviation():
    rows = pd.DataFrame({"name": "reset", "gap": [1.0, 3.0], "gap_std": [7.0, 9.0]})
    means = summarize_rows(rows, ["name"]).iloc[0]
    assert (means.gap_std, means.gap_std_2) == pytest.approx((stdev([1, 3]), 8))


def test_different_requests_do_not_share_a_chart():
    jobs = [
        make_job({"request.clients": client, "method.alpha": alpha}, 10)
        for client in ("[<a>]", "[b]")
        for alpha in ("0.1", "0.2")
    ]
    html = Sweep(jobs).render_files()["sweep.html"].decode()
    assert "Charts for request.clients=[&lt;a&gt;]" in html and "<a>" not in html
    names = {"reset method.alpha=0.1", "reset method.alpha=0.2"}
    assert [names <= texts for _, texts in parse_chart_texts(html)] == [True, True]
