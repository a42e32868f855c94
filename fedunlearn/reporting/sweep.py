"""The jobs of a sweep as one report and one table."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import pandas as pd

from fedunlearn.core.check_results import Status
from fedunlearn.core.errors import format_list
from fedunlearn.core.results import Results
from fedunlearn.reporting import summaries
from fedunlearn.reporting.glossary import CHECK_GROUPS, REFERENCES
from fedunlearn.reporting.markup import to_latex, to_markdown
from fedunlearn.reporting.plotting import Picture
from fedunlearn.reporting.table import (
    STD,
    build_results_table,
    collect_definitions,
    format_cell,
    get_brief_headings,
    parse_worst_status,
    select_brief_metrics,
    summarize_rows,
    to_csv,
)
from fedunlearn.reporting.templates import load_template
from fedunlearn.reporting.trade_offs import plot_against_cost

SWEEP_REPORT = "sweep.html"
METHOD_SECTIONS = (
    "method",
    "methods",
    "settings",
)  # other swept settings change the problem itself


class Sweep:
    """`jobs` has each job's swept values and its results. Means are taken over the seeds."""

    def __init__(self, jobs: Sequence[tuple[Mapping[str, str], Results]]) -> None:
        self.jobs, self.swept = jobs, list(jobs[0][0])
        rows = pd.concat(
            [build_results_table(results).assign(**values) for values, results in jobs],
            ignore_index=True,
        )
        self.rows = rows[[*self.swept, *rows.columns.drop(self.swept)]]
        self.labels = [*(key for key in self.swept if key != "seed"), "name"]
        self.means = summarize_rows(self.rows, self.labels)
        self.models = [model for _, results in jobs for model in results.models]
        self.caption = summaries.MEANS_CAPTION if self.means.runs.max() > 1 else ""

    @cached_property
    def headline(self) -> str:
        """A sentence that names the candidates which passed in every run."""
        prefix = f"Sweep of {len(self.jobs)} {'job' if len(self.jobs) == 1 else 'jobs'}"
        candidates = self.means[~self.means.name.isin(list(REFERENCES))]
        check_group = next(
            (check_group for check_group in ("audit", "checks") if check_group in candidates), None
        )
        if check_group is None or candidates.empty:
            return f"{prefix}."
        passed_labels = [
            _format_label(row, self.labels[::-1])
            for _, row in candidates.iterrows()
            if row[check_group] == f"{row.runs} {Status.PASS}"
        ]
        subject = "the audit against retraining" if check_group == "audit" else "the checks"
        ratio = f"{len(passed_labels)} of {len(candidates)}"
        summary = f"{prefix}: {ratio} candidates passed {subject} in every run"
        return f"{summary} ({format_list(passed_labels)})." if passed_labels else f"{summary}."

    def render_files(self) -> dict[str, bytes]:
        """Return the report and the tables, by file name."""
        std_caption = summaries.STD_CAPTION if self.caption else ""
        return {
            "sweep.csv": to_csv(self.rows),
            "summary.csv": to_csv(self.means),
            "summary.md": to_markdown(self.means, self.labels, self.caption),
            "summary.tex": to_latex(self.means, self.labels, self.caption),
            "summary-std.md": to_markdown(self.means, self.labels, std_caption, STD),
            "summary-std.tex": to_latex(self.means, self.labels, std_caption, STD),
            SWEEP_REPORT: self._render_report().encode(),
        }

    def _render_report(self) -> str:
        errors = (summaries.describe_finding(model) for model in self.models if model.error)
        return load_template("sweep.html").render(
            headline=self.headline,
            swept={key: self.rows[key].unique() for key in self.swept},
            errors=dict.fromkeys(errors),
            notes=dict.fromkeys(note for _, results in self.jobs for note in results.notes),
            approximation_caveat=summaries.APPROXIMATION_CAVEAT if "checks" in self.means else "",
            caption=self.caption,
            columns=get_brief_headings(self.means, self.labels),
            labels=self.labels,
            check_groups=CHECK_GROUPS,
            rows=[row for _, row in self.means.iterrows()],
            format_cell=format_cell,
            parse_worst_status=parse_worst_status,
            charts=self._draw_charts(),
            definitions=collect_definitions(
                self.means, select_brief_metrics(self.means), self.models
            ),
        )

    def _draw_charts(self) -> dict[str, list[Picture]]:
        """Return charts for each scenario: the jobs with the same data, model and request."""
        method_keys = [key for key in self.labels if key.partition(".")[0] in METHOD_SECTIONS]
        scenario_keys = [key for key in self.labels[:-1] if key not in method_keys]
        scenarios = self.means.apply(_format_label, axis=1, keys=scenario_keys)
        charts = {}
        for scenario, rows in self.means.groupby(scenarios, sort=False):
            names = [
                row["name"]
                if row["name"] in REFERENCES
                else _format_label(row, ["name", *method_keys])
                for _, row in rows.iterrows()
            ]
            distinct_rows = rows.assign(name=names).drop_duplicates("name")
            charts[scenario] = list(plot_against_cost(distinct_rows, self.models))
        return charts


def _format_label(row: pd.Series, keys: Sequence[str]) -> str:
    """Return a label such as "reset method.alpha=0.2", without a `method` that repeats the name."""
    keys = [key for key in keys if not (key == "method" and row[key] == row["name"])]
    return " ".join(row[key] if key == "name" else f"{key}={row[key]}" for key in keys)
