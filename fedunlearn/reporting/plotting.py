"""A picture for the report, as an SVG in a data URL."""

import io
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from fedunlearn.core.results import ORIGINAL, RETRAINED, SECOND_RETRAINED

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "fedunlearn",
    "text.parse_math": False,  # a client's name may hold dollar signs
}


class Picture(NamedTuple):
    """An image in the report. `source` is its data URL."""

    title: str
    source: str
    caption: str = ""


@contextmanager
def create_canvas(width: float, height: float) -> Iterator[Figure]:
    """Yield a figure of this size in inches, with the report's style in effect."""
    import matplotlib  # takes half a second, which a refused command should not wait for
    from matplotlib.figure import Figure

    with matplotlib.rc_context(STYLE):
        yield Figure(figsize=(width, height))


def to_data_url(figure: Figure) -> str:
    """Return `figure` as a data URL of an SVG with no timestamp."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", bbox_inches="tight", metadata={"Date": None})
    return "data:image/svg+xml;base64," + b64encode(buffer.getvalue()).decode()


def draw_chart(title: str, caption: str, draw: Callable[[Axes], None]) -> Iterator[Picture]:
    """Yield the chart with its legend, or nothing if `draw` plots no labeled line."""
    with create_canvas(6, 3.3) as figure:
        draw(axes := figure.add_subplot())
        # Matplotlib's default legend would skip a name that starts with an underscore.
        labeled_lines = [
            line for line in axes.lines if not str(line.get_label()).startswith("_child")
        ]
        if labeled_lines:
            labels = [str(line.get_label()) for line in labeled_lines]
            axes.legend(
                labeled_lines,
                labels,
                loc="upper left",
                bbox_to_anchor=(1, 1),
                frameon=False,
                fontsize=8,
            )
            yield Picture(title, to_data_url(figure), caption)


REFERENCE_STYLES = {
    ORIGINAL: {"color": "#c62828", "marker": "X"},
    RETRAINED: {"color": "#111111", "marker": "*"},
    SECOND_RETRAINED: {"color": "#8a8a8a", "marker": "*"},
}
COLORS = ["#1f77b4", "#ff7f0e", "#2ca02c", "#9467bd", "#8c564b", "#e377c2", "#bcbd22", "#17becf"]
MARKERS = "os^DvP<"  # one fewer than the colours, so that a pair seldom repeats


def get_model_style(name: str, index: int) -> dict[str, Any]:
    """Return the plot style of the model in row `index` of a table, whose row 0 is the original."""
    style_index = max(index - 1, 0)
    style = {
        "color": COLORS[style_index % len(COLORS)],
        "marker": MARKERS[style_index % len(MARKERS)],
    }
    return {"label": name} | REFERENCE_STYLES.get(name, style)


def format_log_ticks(*log_axes: Any) -> None:
    """Label only the major ticks of each logarithmic axis, as plain numbers."""
    for axis in log_axes:
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
