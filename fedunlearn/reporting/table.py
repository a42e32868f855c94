"""Results as pandas tables, and as CSV in which a spreadsheet finds no formula to run."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict

import pandas as pd

from fedunlearn.core.check_results import Status, get_worst_status
from fedunlearn.core.results import ORIGINAL, ModelResult, Results
from fedunlearn.reporting.glossary import (
    CHECK_GROUPS,
    METRICS,
    OUTCOME_QUESTIONS,
    OUTCOME_SUMMARIES,
    REFERENCES,
    STATUSES,
    get_metric_info,
)
from fedunlearn.reporting.scores import SCORES

# Column suffixes: the half-width of a mean's 95% interval, and the sample standard deviation.
CI, STD = "ci", "std"
COUNT_HEADINGS = {"runs": "Runs", "unfinished": "Unfinished"}  # of the rows behind a mean
NON_METRIC_COLUMNS = (
    "name",
    "request",
    "error",
    "seed",
    *OUTCOME_QUESTIONS,
    *CHECK_GROUPS,
    *COUNT_HEADINGS,
)


def build_results_table(results: Results) -> pd.DataFrame:
    """Return a row for each model, with its statuses, metrics and cost."""
    rows = [
        {"name": model.name, "request": results.request or None, "error": model.error}
        | {name: str(answer) for name in OUTCOME_QUESTIONS if (answer := getattr(model, name))}
        | {
            check_group: get_worst_status(getattr(model, check_group)).value
            for check_group in CHECK_GROUPS
            if getattr(model, check_group)
        }
        | model.metrics
        | (asdict(model.cost) if model.cost else {})
        for model in results.models
    ]
    metric_names = dict.fromkeys(
        [*METRICS, *(key for model in results.models for key in model.metrics)]
    )
    columns = ["name", "request", *OUTCOME_QUESTIONS, *CHECK_GROUPS, *metric_names, "error"]
    return pd.DataFrame(rows, columns=columns).dropna(axis="columns", how="all")


def get_metric_columns(rows: pd.DataFrame) -> list[str]:
    """Return the metric columns of `rows`: the built-in ones in order, then the custom ones."""
    is_summary = "runs" in rows  # otherwise a name such as `loss_std` is a custom metric
    spread_names = [f"{name}_{spread}" for name in rows for spread in (CI, STD) if is_summary]
    known_names = {*METRICS, *NON_METRIC_COLUMNS, *spread_names}
    custom_names = [name for name in rows.select_dtypes("number") if name not in known_names]
    return [name for name in METRICS if name in rows] + custom_names


def summarize_rows(rows: pd.DataFrame, by: Sequence[str]) -> pd.DataFrame:
    """Average the rows that share `by`. Each metric also gets a `CI` and a `STD` column."""
    from scipy.stats import t

    spread_names = [f"{name}_{spread}" for name in rows for spread in (CI, STD)]
    rows = rows.rename(columns={name: f"{name}_2" for name in spread_names})  # custom metrics
    groups = rows.groupby(list(by), sort=False)
    columns = {"runs": groups.size()}
    if "error" in rows:
        columns["unfinished"] = groups["error"].count()
    for name in (name for name in OUTCOME_QUESTIONS if name in rows):
        columns[name] = groups[name].agg(_format_counts, values=OUTCOME_SUMMARIES)
    for check_group in (check_group for check_group in CHECK_GROUPS if check_group in rows):
        columns[check_group] = groups[check_group].agg(_format_counts, values=Status)
    for name in (name for name in get_metric_columns(rows) if name not in by):
        columns[name] = groups[name].mean()
        columns[f"{name}_{CI}"] = groups[name].sem() * t.ppf(0.975, groups[name].count() - 1)
        columns[f"{name}_{STD}"] = groups[name].std()
    return pd.DataFrame(columns).reset_index()


def _format_counts(cells: pd.Series, values: Iterable[str]) -> str:
    counts = cells.value_counts()
    return ", ".join(f"{counts[value]} {value}" for value in values if value in counts)


def parse_worst_status(cell: str) -> Status | None:
    """Return the most severe status in a cell such as "pass" or "2 pass, 1 fail", if any."""
    return next((status for status in reversed(Status) if status in cell), None)


def to_csv(rows: pd.DataFrame) -> bytes:
    """Return `rows` as CSV, with a quote before text that a spreadsheet would evaluate."""
    return rows.map(_escape_formula).rename(columns=_escape_formula).to_csv(index=False).encode()


def _escape_formula(cell: object) -> object:
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def select_report_metrics(rows: pd.DataFrame) -> list[str]:
    """Return the report's metrics. The audit's score on forget rows supersedes the clients'."""
    excluded_names = {f"forget_{key}" for key in _find_audited_scores(rows)}
    return [name for name in get_metric_columns(rows) if name not in excluded_names]


def select_brief_metrics(rows: pd.DataFrame) -> list[str]:
    """Return the metrics for a table that must fit a terminal or a page."""
    excluded_names = {
        name for name in METRICS if name.startswith("held_out_") and _find_audited_scores(rows)
    }
    return [
        name
        for name in select_report_metrics(rows)
        if get_metric_info(name).is_brief and name not in excluded_names
    ]


def _find_audited_scores(rows: pd.DataFrame) -> list[str]:
    return [score.key for score in SCORES.values() if f"forget_train_{score.key}" in rows]


def get_brief_headings(rows: pd.DataFrame, labels: Sequence[str]) -> dict[str, str]:
    """Return each column's heading: the `labels` that name a row, then statuses, then metrics."""
    return (
        {name: "Model" if name == "name" else name for name in labels}
        | {name: heading for name, heading in COUNT_HEADINGS.items() if name in rows}
        | {name: name.capitalize() for name in _select_brief_statuses(rows)}
        | {name: get_metric_info(name).label for name in select_brief_metrics(rows)}
    )


def _select_brief_statuses(rows: pd.DataFrame) -> list[str]:
    """Return the status columns. `removal` and `quality` replace `checks` unless one has failed."""
    names = [name for name in (*OUTCOME_QUESTIONS, *CHECK_GROUPS) if name in rows]
    if "removal" in rows and "checks" in rows:
        checks = rows.checks[rows.name != ORIGINAL].dropna()
        if not checks.str.contains(Status.FAIL).any():
            names.remove("checks")
    return names


def format_cell(row: pd.Series, name: str, spread: str = CI) -> str:
    """Format the column `name` of `row`, with its `spread`, `CI` or `STD`, if it has one."""
    value, radius = row.get(name), row.get(f"{name}_{spread}")
    if pd.isna(value):
        return ""
    if isinstance(value, str) or name in NON_METRIC_COLUMNS:
        return str(value)
    format_spec = "z" + get_metric_info(name).format
    if pd.isna(radius):
        return f"{value:{format_spec}}"
    if format_spec.endswith("g") and radius > 1e-9 * abs(
        value
    ):  # both end at the radius's second digit
        format_spec = f"z.{max(0, 1 - math.floor(math.log10(radius)))}f"
    return f"{value:{format_spec}} ± {radius:{format_spec}}"


def collect_definitions(
    rows: pd.DataFrame, metric_names: Sequence[str], models: Sequence[ModelResult]
) -> dict[str, str]:
    """Return the definitions of the reference models, statuses and `metric_names` in a table."""
    names = set(rows.get("name", ()))
    check_groups = [check_group for check_group in CHECK_GROUPS if check_group in rows]
    terms = {
        name: text for name, text in REFERENCES.items() if name in names and names != {ORIGINAL}
    }
    if "unfinished" in rows:
        terms[COUNT_HEADINGS["unfinished"]] = (
            "Runs that ended in an error. The means leave them out."
        )
    for name in (name for name in OUTCOME_QUESTIONS if name in rows):
        terms[name.capitalize()] = OUTCOME_QUESTIONS[name]
        words = " ".join(rows[name].dropna()).replace(",", "").split()
        terms |= {str(word): text for word, text in OUTCOME_SUMMARIES.items() if word in words}
    terms |= {check_group.capitalize(): CHECK_GROUPS[check_group] for check_group in check_groups}
    terms |= {status.value: text for status, text in STATUSES.items() if check_groups}
    infos = (get_metric_info(name, models) for name in metric_names)
    return terms | {info.label: info.definition for info in infos if info.definition}
