"""The result files of a run directory: the HTML report, and the metrics in four formats."""

from collections.abc import Sequence

from pydantic import TypeAdapter

from fedunlearn.core.check_results import Check, Status, get_worst_status
from fedunlearn.core.quality import Quality
from fedunlearn.core.removal import Removal
from fedunlearn.core.results import Results
from fedunlearn.reporting import summaries
from fedunlearn.reporting.charts import draw_charts
from fedunlearn.reporting.glossary import (
    CHECK_GROUPS,
    OUTCOME_QUESTIONS,
    OUTCOME_SUMMARIES,
    QUESTIONS,
    TERMS,
    get_metric_info,
)
from fedunlearn.reporting.markup import to_latex, to_markdown
from fedunlearn.reporting.plotting import Picture
from fedunlearn.reporting.table import (
    build_results_table,
    collect_definitions,
    format_cell,
    select_report_metrics,
    to_csv,
)
from fedunlearn.reporting.templates import load_template
from fedunlearn.storage.run_directory import (
    METRICS_CSV,
    METRICS_JSON,
    METRICS_LATEX,
    METRICS_MARKDOWN,
    REPORT,
)

MAX_COEFFICIENT_COUNT = 500  # in the report


def render_result_files(results: Results, pictures: Sequence[Picture] = ()) -> dict[str, bytes]:
    """Return the report and the metrics files, by file name."""
    rows = build_results_table(results)
    return {
        METRICS_JSON: TypeAdapter(Results).dump_json(results, indent=1),
        METRICS_CSV: to_csv(rows),
        METRICS_MARKDOWN: to_markdown(rows, ["name"]),
        METRICS_LATEX: to_latex(rows, ["name"]),
        REPORT: render_report(results, pictures).encode(),
    }


def render_report(results: Results, pictures: Sequence[Picture] = ()) -> str:
    """Return the HTML report, which embeds `pictures` and the charts of `results`."""
    table = build_results_table(results)
    evaluated_models = summaries.select_evaluated_models(results)
    checks = [check for model in evaluated_models for check in model.checks + model.audit]
    is_approximate = results.removal is not Removal.EXACT and any(
        model.checks and model.removal is not Removal.EXACT for model in evaluated_models
    )
    metric_names = select_report_metrics(table)
    return load_template("report.html").render(
        results=results,
        status=_get_header_status(results, checks),
        outcome_questions={name: text for name, text in OUTCOME_QUESTIONS.items() if name in table},
        outcome_summaries=OUTCOME_SUMMARIES,
        findings=[
            ("" if model.error else get_worst_status(model.audit), text)
            for model in evaluated_models
            if (text := summaries.describe_finding(model))
        ],
        approximation_caveat=summaries.APPROXIMATION_CAVEAT if is_approximate else "",
        rows=[row for _, row in table.iterrows()],
        check_groups={name: text for name, text in CHECK_GROUPS.items() if name in table},
        metrics={name: get_metric_info(name, results.models) for name in metric_names},
        definitions=(TERMS if checks else {})
        | collect_definitions(table, metric_names, results.models),
        questions=QUESTIONS,
        sort_by_severity=summaries.sort_by_severity,
        format_cell=format_cell,
        charts=list(draw_charts(results)) if results.models else [],
        pictures=pictures,
        max_coefficient_count=MAX_COEFFICIENT_COUNT,
        evaluated_models=evaluated_models,
    )


def _get_header_status(results: Results, checks: Sequence[Check]) -> str:
    """Return the status that colors the report's header, or "" for none."""
    if results.removal is Removal.EXACT:
        return Status.PASS if results.quality is Quality.PRESERVED else ""
    return get_worst_status(checks) if checks and results.command != "compare" else ""
