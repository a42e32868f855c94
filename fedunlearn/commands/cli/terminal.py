"""Progress and results in a terminal. User-supplied text is never interpreted as markup."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import pandas as pd
from rich import box
from rich.console import Console
from rich.progress import BarColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bars
from rich.table import Table
from rich.text import Text

from fedunlearn.core.check_results import Check, Status, get_worst_status
from fedunlearn.core.progress import Progress
from fedunlearn.core.quality import shows_degradation
from fedunlearn.core.removal import FORGETTING_CHECKS
from fedunlearn.core.results import ModelResult, Results
from fedunlearn.reporting import summaries
from fedunlearn.reporting.glossary import CHECK_GROUPS
from fedunlearn.reporting.sweep import Sweep
from fedunlearn.reporting.table import (
    build_results_table,
    format_cell,
    get_brief_headings,
    parse_worst_status,
    select_brief_metrics,
)

# A log has no colours, so each status has a symbol too.
STATUS_SYMBOLS = {Status.PASS: "+", Status.INCONCLUSIVE: "?", Status.FAIL: "!"}
STATUS_STYLES = {
    Status.PASS: "green",
    Status.INCONCLUSIVE: "yellow",
    Status.FAIL: "bold reverse red",
}


def create_console(stderr: bool = False) -> Console:
    """Return a console that prints text as it is, without markup or line breaks."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


class TerminalProgress(Progress):
    """Bars on a terminal. Elsewhere, one line as each outer stage begins."""

    def __init__(self) -> None:
        self.console = create_console(stderr=True)
        self.bars = Bars(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn("{task.completed}/{task.total}"),
            TimeElapsedColumn(),
            console=self.console,
            transient=True,
            disable=not self.console.is_terminal,
        )

    @contextmanager
    def stage(self, title: str, total: int | None = None) -> Iterator[Callable[[], None]]:
        """Show the stage while it runs, and yield a function that advances it by one step."""
        is_outermost = not self.bars.tasks
        if is_outermost and self.console.is_terminal:
            self.bars.start()
        elif is_outermost and total:
            self.console.print(f"{title} ...")
        task = self.bars.add_task(title, total=total)
        try:
            with super().stage(title, total):
                yield lambda: self.bars.advance(task)
        finally:
            self.bars.remove_task(task)
            if is_outermost and self.console.is_terminal:
                self.bars.stop()

    def note(self, text: str) -> None:
        """Log `text`, and print it at once."""
        super().note(text)
        self.console.print(text, style="yellow")


def print_results(results: Results) -> None:
    """Print the headline, any failures, the notes and one table. The report has the details."""
    console = create_console()
    console.print(results.headline, style="bold red" if results.failed else "bold")
    models = summaries.select_evaluated_models(results)
    for model in models:
        has_failed_audit = get_worst_status([*model.audit, *model.traces]) is Status.FAIL
        if (model.error or has_failed_audit) and (finding := summaries.describe_finding(model)):
            _print_finding(console, Status.FAIL, finding)
        # A failed check stops nothing in `compare`, or for a baseline of `run`.
        if results.command != "compare" and (results.command != "run" or model is models[0]):
            for check in model.checks:
                # A failure that was downgraded to inconclusive has a note on what to do about it.
                is_past_limit = check.is_above_limit or check.is_below_limit
                is_degraded = check.name not in FORGETTING_CHECKS and shows_degradation(check)
                if check.status is Status.FAIL or is_past_limit or is_degraded:
                    description = _describe_check(check, model, len(models) > 1)
                    _print_finding(console, check.status, description)
    for note in results.notes:
        console.print(f"Note: {note}", style="yellow")
    rows = build_results_table(results)
    if len(get_brief_headings(rows, ["name"])) > 1:
        _print_table(rows, ["name"])


def print_sweep(sweep: Sweep) -> None:
    """Print the headline of `sweep`, and its table of means."""
    console = create_console()
    console.print(f"\n{sweep.headline}", style="bold")
    if sweep.caption:
        console.print(sweep.caption)
    _print_table(sweep.means, sweep.labels)


def _describe_check(check: Check, model: ModelResult, include_model_name: bool) -> str:
    title = f"{check.title} ({model.name})" if include_model_name else check.title
    measurement = f"{title}: {check.formatted_value}. Limit: {check.formatted_limit}."
    return f"{measurement}\n{check.note}" if check.note else measurement


def _print_finding(console: Console, status: Status, description: str) -> None:
    label = _format_status(status)
    indentation = " " * (len(label) + 1)
    console.print(Text.assemble(label, " ", description.replace("\n", f"\n{indentation}")))


def _format_status(cell: str) -> Text:
    """Return a cell such as "pass" or "2 pass, 1 fail", in the style of its worst status."""
    if (status := parse_worst_status(cell)) is None:
        return Text(cell)
    text = f"{STATUS_SYMBOLS[status]} {cell.replace('fail', 'FAIL')}"
    return Text.assemble((text, STATUS_STYLES[status]))


def _print_table(rows: pd.DataFrame, labels: Sequence[str]) -> None:
    headings, metric_names = get_brief_headings(rows, labels), select_brief_metrics(rows)
    table = Table(box=box.SIMPLE_HEAD, padding=0, pad_edge=False)
    for name, heading in headings.items():
        is_metric = name in metric_names
        table.add_column(_wrap_heading(heading), justify="right" if is_metric else "left")
    for _, row in rows.iterrows():
        cells = {name: format_cell(row, name) for name in headings}
        table.add_row(
            *(
                _format_status(cell) if name in CHECK_GROUPS else Text(cell)
                for name, cell in cells.items()
            )
        )
    console = create_console()
    console.width = 1000  # a line that wraps is better than a truncated value
    console.print(table)


def _wrap_heading(heading: str) -> str:
    """Break `heading` into lines that are no wider than its longest word."""
    return textwrap.fill(heading, max(map(len, heading.split())), break_on_hyphens=False)
