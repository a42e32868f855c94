"""Charts of one metric against another, with a point for each row of a table."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import pandas as pd

from fedunlearn.core.results import ORIGINAL, RETRAINED, ModelResult
from fedunlearn.reporting.glossary import METRICS, get_metric_info
from fedunlearn.reporting.plotting import Picture, draw_chart, format_log_ticks, get_model_style
from fedunlearn.reporting.scores import SCORES
from fedunlearn.reporting.table import select_brief_metrics

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COST_METRIC = "seconds"
FORGETTING_METRICS = [
    "backdoor",
    *(f"{rows}_{score.key}" for rows in ("forget_train", "forget") for score in SCORES.values()),
    "marks_z",
    "hard_auc",
    "ulira_auc",
]
UTILITY_METRICS = [
    f"{rows}_{score.key}" for rows in ("retain_test", "held_out") for score in SCORES.values()
]
REFERENCE_CAPTION = "The best methods lie near the retrained model's line, and to the left."
ERROR_BAR_CAPTION = " Bars are 95% confidence intervals over the seeds."


def plot_against_cost(rows: pd.DataFrame, models: Sequence[ModelResult]) -> Iterator[Picture]:
    """Yield a chart against time of each forgetting metric, the utility and each custom metric."""
    metric_names = select_brief_metrics(rows.dropna(axis="columns", how="all"))
    if COST_METRIC not in metric_names:
        return
    categories = {name: "Forgetting" for name in FORGETTING_METRICS if name in metric_names}
    categories |= dict.fromkeys(
        [name for name in UTILITY_METRICS if name in metric_names][:1], "Utility"
    )
    categories |= {name: "Custom metric" for name in metric_names if name not in METRICS}
    caption = REFERENCE_CAPTION if RETRAINED in set(rows.name) else "Left is cheaper."
    if f"{COST_METRIC}_ci" in rows and rows[f"{COST_METRIC}_ci"].notna().any():
        caption += ERROR_BAR_CAPTION
    for name, category in categories.items():
        title = f"{category} against cost: {get_metric_info(name, models).label}"
        yield from draw_chart(title, caption, partial(_draw_scatter, rows, COST_METRIC, name))


def plot_against_utility(rows: pd.DataFrame) -> Iterator[Picture]:
    """Yield a chart of the first forgetting metric against the first utility metric."""
    x_names, y_names = (
        [name for name in names if name in rows] for names in (UTILITY_METRICS, FORGETTING_METRICS)
    )
    if x_names and y_names:
        caption = "The best methods lie near the retrained model."
        draw = partial(_draw_scatter, rows, x_names[0], y_names[0])
        yield from draw_chart("Forgetting against utility", caption, draw)


def _draw_scatter(rows: pd.DataFrame, x_name: str, y_name: str, axes: Axes) -> None:
    from matplotlib.ticker import LogLocator

    for index, (_, row) in enumerate(rows.iterrows()):
        name = row["name"]
        x = row[x_name]
        y = row[y_name]
        style = get_model_style(row["name"], index)
        if pd.isna(y):
            continue
        if name == RETRAINED:
            axes.axhline(y, color=style["color"], linewidth=0.8, linestyle=":")
        if pd.notna(x):
            axes.plot([x], [y], linestyle="", markersize=7, **style)
            if pd.notna(radius := row.get(f"{y_name}_ci")):
                axes.vlines(x, y - radius, y + radius, color=style["color"], linewidth=1)
        elif name == ORIGINAL:  # it cost nothing, which a logarithmic axis cannot show
            axes.axhline(y, color=style["color"], linewidth=0.8, linestyle="--", label=name)
    axes.set(xlabel=get_metric_info(x_name).label, ylabel=get_metric_info(y_name).label)
    if x_name == COST_METRIC and rows[COST_METRIC].max() > 3 * rows[COST_METRIC].min() > 0:
        axes.set(xscale="log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        format_log_ticks(axes.xaxis)
