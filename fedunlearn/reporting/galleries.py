"""Pictures with one panel or one row for each model. Simulations only: they show samples."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedunlearn.numerics.labeled_batch import LabeledBatch
from fedunlearn.reporting.plotting import Picture, create_canvas, to_data_url

MAX_COLUMN_COUNT = 4
FORGET_ROW_STYLE = {"c": "black", "s": 8, "marker": "x", "linewidths": 0.5, "rasterized": True}
REGIONS_CAPTION = (
    "Each model's class at every point. Dots are retained rows, and crosses forget rows."
)


def draw_decision_regions(
    regions: Mapping[str, np.ndarray],
    extent: tuple[float, float, float, float],
    retain: LabeledBatch,
    forget: LabeledBatch,
) -> Picture:
    """Draw a panel for each model in `regions`, with its predicted classes over `extent`."""
    row_count = math.ceil(len(regions) / MAX_COLUMN_COUNT)
    color_options = {"cmap": "tab10", "vmin": -0.5, "vmax": 9.5}
    column_count = min(MAX_COLUMN_COUNT, len(regions))
    with create_canvas(3.2 * column_count, 3 * row_count) as figure:
        for panel_number, (name, classes) in enumerate(regions.items(), start=1):
            axes: Any = figure.add_subplot(
                row_count, column_count, panel_number, title=name, xticks=[], yticks=[]
            )
            axes.imshow(
                classes, extent=extent, origin="lower", alpha=0.3, aspect="auto", **color_options
            )
            axes.scatter(*retain.x.T.numpy(), c=retain.y, s=4, rasterized=True, **color_options)
            axes.scatter(*forget.x.T.numpy(), **FORGET_ROW_STYLE)
        return Picture("Decision boundaries", to_data_url(figure), REGIONS_CAPTION)


def draw_image_grid(
    title: str,
    caption: str,
    rows: Mapping[str, Tensor],
    heatmaps: Mapping[str, Tensor] | None = None,
) -> Picture:
    """Draw each image batch in `rows` as a labeled row, under its `heatmaps` if it has any."""
    first_batch = next(iter(rows.values()))
    low, high = float(first_batch.min()), float(first_batch.max())
    max_intensity = (
        torch.stack(list(heatmaps.values())).amax((0, 2, 3), keepdim=True)[0] if heatmaps else None
    )
    with create_canvas(0.9 * len(first_batch), len(rows)) as figure:
        for panel_number, (name, batch) in enumerate(rows.items(), start=1):
            axes = figure.add_subplot(
                len(rows), 1, panel_number, xticks=[], yticks=[], frame_on=False
            )
            strip = ((torch.cat(list(batch), 2) - low) / (high - low)).clamp(0, 1)
            axes.imshow(strip.expand(3, -1, -1).permute(1, 2, 0).numpy())
            if heatmaps and max_intensity is not None and name in heatmaps:
                intensity = torch.cat(list(heatmaps[name] / max_intensity.clamp(min=1e-12)), 1)
                axes.imshow(intensity.numpy(), cmap="inferno", alpha=0.6, vmin=0, vmax=1)
            axes.set_ylabel(name, rotation=0, ha="right", va="center")
        return Picture(title, to_data_url(figure), caption)
