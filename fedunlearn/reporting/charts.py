"""The report's charts. A chart with no data is left out."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from fedunlearn.core.results import RETRAINED, ModelResult, Results
from fedunlearn.reporting.glossary import METRICS
from fedunlearn.reporting.loss_charts import StyledModels, draw_loss_charts
from fedunlearn.reporting.plotting import Picture, draw_chart, format_log_ticks, get_model_style
from fedunlearn.reporting.scores import SCORES, Score, capitalize_first
from fedunlearn.reporting.table import build_results_table
from fedunlearn.reporting.trade_offs import plot_against_cost, plot_against_utility

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_TICK_COUNT = 40
ATTACKS = {
    "hard": "the hard-example attack",
    "lira": "LiRA",
    "ulira": "U-LiRA",
    "loss": "the loss attack",
}
ROC_CAPTION = "The dotted diagonal is chance. Above it, the attack detects forget rows."


def draw_charts(results: Results) -> Iterator[Picture]:
    """Yield each chart for which `results` has data."""
    models, score, rows = results.models, SCORES[results.score], build_results_table(results)
    styled_models = [
        (model, get_model_style(model.name, index)) for index, model in enumerate(models)
    ]
    draw_curves = partial(_draw_curves, styled_models)
    draw_points = partial(_draw_points, styled_models)
    curve_names = dict.fromkeys(name for model in models for name in model.curves)
    score_label = capitalize_first(score.label)
    if any(model.name == RETRAINED for model in models):  # these charts need its metrics
        yield from plot_against_cost(rows, models)
        yield from plot_against_utility(rows)
    yield from _draw_setting_charts(models, score)
    for attack in (name.removeprefix("roc_") for name in curve_names if name.startswith("roc_")):
        title = f"ROC curve of {ATTACKS.get(attack, attack)}"
        yield from draw_chart(title, ROC_CAPTION, partial(_draw_roc_curves, styled_models, attack))
    point_charts = {
        "by_class": (
            f"Test {score.name} by class",
            "Only a forgotten class should differ much from the original.",
            score_label,
        ),
        "by_client": (
            f"Holdout {score.name} by client",
            "On each client's rows that were held out of training.",
            score_label,
        ),
        "mask_by_layer": (
            "Weights selected, by layer",
            "The fraction of each layer that the method chose to reset or change.",
            "Weights selected (%)",
        ),
    }
    for field, (title, caption, y_label) in point_charts.items():
        if any(getattr(model, field) for model in models):  # an empty chart is slow too
            yield from draw_chart(title, caption, partial(draw_points, field, y_label))
    yield from draw_loss_charts(styled_models)
    for name in (name for name in curve_names if name.endswith("_by_second")):
        yield from draw_chart(
            f"Test {score.name} while retraining",
            "How soon a model trained from the start catches up.",
            partial(draw_curves, name, "Time (s)", score_label),
        )


def _draw_setting_charts(models: list[ModelResult], score: Score) -> Iterator[Picture]:
    """Yield a chart for each numeric setting that a comparison varied with the others fixed."""
    series = defaultdict(list)
    for model in models:
        name, *changes = model.name.split(" ")
        key = changes[0].partition("=")[0] if len(changes) == 1 else ""
        if isinstance(model.settings.get(key), int | float) and model.metrics:
            series[name, key].append(model)

    def draw_series(key: str, swept_models: list[ModelResult], axes: Axes) -> None:
        swept_models = sorted(swept_models, key=lambda model: model.settings[key])
        for rows in ("retain_test", "forget_test", "forget_train"):
            if (metric_name := f"{rows}_{score.key}") in swept_models[0].metrics:
                points = [
                    (model.settings[key], model.metrics.get(metric_name)) for model in swept_models
                ]
                axes.plot(*zip(*points, strict=True), marker="o", label=METRICS[metric_name].label)
        axes.set(xlabel=key, ylabel=capitalize_first(score.label))

    for (name, key), swept_models in series.items():
        if len(swept_models) > 1:
            title, caption = f"{name}: the effect of {key}", "All other settings are the same."
            yield from draw_chart(title, caption, partial(draw_series, key, swept_models))


def _draw_roc_curves(styled_models: StyledModels, attack: str, axes: Axes) -> None:
    _draw_curves(
        styled_models,
        f"roc_{attack}",
        "Unseen rows flagged (false positive rate)",
        "Forget rows found (true positive rate)",
        axes,
    )
    axes.plot([1e-3, 1], [1e-3, 1], color="#bbbbbb", linewidth=0.8, linestyle=":")
    axes.set(xscale="log", yscale="log", xlim=(1e-3, 1), ylim=(1e-3, 1))
    format_log_ticks(axes.xaxis, axes.yaxis)


def _draw_curves(
    styled_models: StyledModels, name: str, x_label: str, y_label: str, axes: Axes
) -> None:
    for model, style in styled_models:
        if points := model.curves.get(name):
            axes.plot(*zip(*points, strict=True), linewidth=1.2, markersize=3, markevery=5, **style)
    axes.set(xlabel=x_label, ylabel=y_label)


def _draw_points(styled_models: StyledModels, field: str, y_label: str, axes: Axes) -> None:
    series = [
        (values, style) for model, style in styled_models if (values := getattr(model, field))
    ]
    keys = dict.fromkeys(key for values, _ in series for key in values)
    positions = {key: index for index, key in enumerate(keys)}
    for index, (values, style) in enumerate(series):
        offset = 0.6 * ((index + 0.5) / len(series) - 0.5)
        x_values = [positions[key] + offset for key in values]
        axes.plot(x_values, list(values.values()), linestyle="", markersize=4, **style)
    tick_keys = list(positions)[:: len(positions) // MAX_TICK_COUNT + 1]
    rotation = 90 if max(map(len, tick_keys), default=0) * len(tick_keys) > 50 else 0
    axes.set_xticks(
        [positions[key] for key in tick_keys], [key[:30] for key in tick_keys], rotation=rotation
    )
    axes.set(ylabel=y_label, ylim=(0, 102) if field == "mask_by_layer" else None)
