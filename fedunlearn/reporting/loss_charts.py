"""The charts of losses by round: of the training, and of each method's recovery."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from fedunlearn.core.results import HOLDOUT_LOSS, ORIGINAL, TRAINING_LOSS, ModelResult
from fedunlearn.reporting.plotting import Picture, draw_chart, format_log_ticks

if TYPE_CHECKING:
    from matplotlib.axes import Axes

type StyledModels = list[tuple[ModelResult, dict[str, Any]]]

CURVE_STYLES: dict[str, dict[str, Any]] = {
    TRAINING_LOSS: {"label": "Training loss", "color": "#1f77b4"},
    HOLDOUT_LOSS: {"label": "Holdout loss", "color": "#ff7f0e"},
}
CAPTION = (
    "The clients' mean loss during each round on their training rows, and of the global model on"
    " their holdout rows. If the holdout loss rises while the training loss falls, the model"
    " overfits."
)
MAX_MARKER_COUNT = 25  # on one curve
MAX_LINEAR_LENGTH_RATIO = 4  # between the longest and the shortest curve on a linear axis


def draw_loss_charts(styled_models: StyledModels) -> Iterator[Picture]:
    """Yield the chart of the training, and that of the rounds which followed a request."""
    recovering = []
    for model, style in styled_models:
        if model.name == ORIGINAL:
            yield from draw_chart("Loss by round", CAPTION, partial(_draw_both_losses, model))
        elif model.curves.get(TRAINING_LOSS):
            recovering.append((model, style))
    if len(recovering) == 1:
        model = recovering[0][0]
        title = f"Recovery by round: {model.name}"
        yield from draw_chart(title, CAPTION, partial(_draw_both_losses, model))
    elif recovering:
        has_holdout = any(model.curves.get(HOLDOUT_LOSS) for model, _ in recovering)
        yield from draw_chart(
            "Recovery by round",
            "The loss on retained rows, over the rounds that each method trained. A method should"
            " reach retraining's level in fewer rounds.",
            partial(_draw_recovery, recovering, HOLDOUT_LOSS if has_holdout else TRAINING_LOSS),
        )


def _draw_both_losses(model: ModelResult, axes: Axes) -> None:
    for name, style in CURVE_STYLES.items():
        _draw_curve(model.curves.get(name, []), style | {"marker": "o"}, axes)
    axes.set(xlabel="Round", ylabel="Loss")
    axes.locator_params(axis="x", integer=True)


def _draw_recovery(styled_models: StyledModels, name: str, axes: Axes) -> None:
    for model, style in styled_models:
        _draw_curve(model.curves.get(name, []), style, axes)
    axes.set(xlabel="Round", ylabel=CURVE_STYLES[name]["label"])
    lengths = [len(model.curves[TRAINING_LOSS]) for model, _ in styled_models]
    if max(lengths) > max(MAX_MARKER_COUNT, MAX_LINEAR_LENGTH_RATIO * min(lengths)):
        axes.set_xscale("symlog", base=2, linthresh=2)
        format_log_ticks(axes.xaxis)
    else:
        axes.locator_params(axis="x", integer=True)


def _draw_curve(points: list[tuple[float, float]], style: dict[str, Any], axes: Axes) -> None:
    if points:
        step = len(points) // MAX_MARKER_COUNT + 1
        axes.plot(*zip(*points, strict=True), linewidth=1.2, markersize=3, markevery=step, **style)
