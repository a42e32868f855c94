"""A node's training plan: which rows the app's handlers may use, and their watermarks.

A plan is written at each command, and outlives it, so it also binds a strategy that is not wrapped.
It holds hashes only, and a round needs no pass over the data to apply it.
"""

import secrets
import time
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import torch
from torch import nn

from fedunlearn.core.config.fields import define_record, get_type_adapter
from fedunlearn.core.config.schema import DataConfig
from fedunlearn.core.requests import Selection
from fedunlearn.federation.client.site import Site
from fedunlearn.messages import QueryContext
from fedunlearn.numerics.training.watermarks import Watermarker
from fedunlearn.runtime.app.items import AppRows, ItemIdentity, compute_item_signatures
from fedunlearn.runtime.app.loaders import BatchWatermarker, ItemSelection, LoaderInterceptor
from fedunlearn.storage.client_state import read_arrays, write_arrays

DRAW_COUNT = 16  # resamplings of a row set that may not be summed exactly; each round uses one
PROBE_COUNT = 4  # items that must match before a data set counts as the planned one
MAX_EXCLUDED_PROBE_COUNT = 64
UNKNOWN = -1


@define_record
class PlanSettings:
    """The part of a plan that has no value for each row."""

    is_restricted: bool  # a request names data of this node, so unknown rows may be forgotten ones
    is_withdrawn: bool
    identity: ItemIdentity = field(default_factory=ItemIdentity)
    watermark_kind: Literal["image", "array", "tokens"] | None = None
    input_shape: list[int] = field(default_factory=list)
    created_ns: int = 0
    updated_ns: int = 0


@dataclass(frozen=True)
class TrainingPlan:
    """The plan of one run at one node.

    Attributes:
        arrays: For each row `signatures`, `is_holdout` and `watermark_keys`. `multiplicities`, of
            shape (draws, rows). The watermarks' `amplitude` and `lower_bounds`, if it has them.
    """

    settings: PlanSettings
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def for_withdrawal(cls) -> Self:
        """Return the plan of a node whose data are all forgotten."""
        return cls(PlanSettings(is_restricted=True, is_withdrawn=True))

    @classmethod
    def from_site(cls, site: Site, rows: AppRows) -> Self:
        """Return the plan for the requests in the query context of `site`."""
        query_context, partition = site.query_context, site.partition
        selections = query_context.forgotten, query_context.forget, query_context.pending
        is_restricted = any(selection != Selection() for selection in selections)
        multiplicities = np.ones((1, len(site.dataset)))
        if is_restricted:
            multiplicities = _draw_multiplicities(site)
        arrays = {
            "signatures": rows.signatures,
            "is_holdout": rows.dataset.holdout,
            "watermark_keys": partition.watermark_keys.numpy(),
            "multiplicities": multiplicities.astype(np.uint8),
        }
        settings = PlanSettings(
            is_restricted=is_restricted, is_withdrawn=False, identity=rows.identity
        )
        if len(site.retained) and (spec := query_context.model):
            model = site.runner.cache.get_model(spec, site.device, site.runner.raw_inputs).model
            watermarker = site.runner.build_watermarker(model, site.retained, 1.0)
            if watermarker.kind in ("image", "array", "tokens"):
                settings = replace(
                    settings, watermark_kind=watermarker.kind, input_shape=spec.shape
                )
                arrays["amplitude"] = watermarker.amplitude.numpy()
            if watermarker.lower_bounds is not None:
                arrays["lower_bounds"] = watermarker.lower_bounds.numpy()
        return cls(settings, arrays)

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Return the plan in `path`, or None if there is no such file."""
        if not (arrays := read_arrays(path)):
            return None
        text = arrays.pop("settings").tobytes()
        return cls(get_type_adapter(PlanSettings).validate_json(text), arrays)

    def write(self, path: Path) -> None:
        """Write the plan to `path`, and keep the creation time of the plan that it replaces."""
        previous, now = self.read(path), time.time_ns()
        created_ns = previous.settings.created_ns if previous else now
        settings = replace(self.settings, created_ns=created_ns, updated_ns=now)
        text = get_type_adapter(PlanSettings).dump_json(settings)
        write_arrays(path, self.arrays | {"settings": np.frombuffer(text, np.uint8)})

    @property
    def is_excluded(self) -> np.ndarray:
        """Return the mask of the rows that no round uses."""
        return ~self.arrays["multiplicities"].any(0)

    def count_training_rows(self) -> tuple[int, int]:
        """Count all training rows, and those of them that are not excluded."""
        is_training = ~self.arrays["is_holdout"]
        return int(is_training.sum()), int((is_training & ~self.is_excluded).sum())

    def create_interceptor(self, config: DataConfig, strength: float) -> LoaderInterceptor:
        """Return the interceptor for one message, which adds watermarks of `strength`."""
        settings, draws, watermarker = self.settings, self.arrays["multiplicities"], None
        if strength and settings.watermark_kind:
            amplitude = strength * torch.tensor(self.arrays["amplitude"])
            bounds = self.arrays.get("lower_bounds")
            row_watermarker = Watermarker(
                nn.Module(),
                settings.watermark_kind,
                amplitude if settings.watermark_kind == "array" else amplitude.reshape(()),
                None if bounds is None else torch.tensor(bounds),
            )
            watermarker = BatchWatermarker(row_watermarker, settings.input_shape, config.input)
        matcher = _RowMatcher(self, config)
        select_items = partial(self._select_items, matcher, draws[secrets.randbelow(len(draws))])
        return LoaderInterceptor(select_items, watermarker, changes_length=settings.is_restricted)

    def _select_items(
        self, matcher: _RowMatcher, multiplicities: np.ndarray, dataset: Any, indices: np.ndarray
    ) -> ItemSelection | None:
        rows = matcher.match_items(dataset, indices)
        is_known = rows != UNKNOWN
        if not is_known.any():
            return None
        has_training_rows = not self.arrays["is_holdout"][rows[is_known]].all()
        return ItemSelection(
            np.where(is_known, multiplicities[rows], not self.settings.is_restricted),
            torch.from_numpy(self.arrays["watermark_keys"][rows]) if has_training_rows else None,
        )


def is_withdrawn(query_context: QueryContext) -> bool:
    """Return whether a committed, current or pending request names the whole client."""
    selections = query_context.forgotten, query_context.forget, query_context.pending
    return any(selection.everything for selection in selections)


def read_binding_plan(directory: Path) -> TrainingPlan | None:
    """Return the exclusions for a strategy that names no run, or None if there are none.

    They are those of all runs that have been used since the node's latest run was created.
    """
    plans = [plan for path in directory.glob("[0-9a-f]" * 32) if (plan := TrainingPlan.read(path))]
    created_ns = max((plan.settings.created_ns for plan in plans), default=0)
    plans = [p for p in plans if p.settings.is_restricted and p.settings.updated_ns >= created_ns]
    if not plans:
        return None
    if any(plan.settings.is_withdrawn for plan in plans):
        return TrainingPlan.for_withdrawal()
    latest = max(plans, key=lambda plan: plan.settings.updated_ns)
    excluded = np.concatenate([plan.arrays["signatures"][plan.is_excluded] for plan in plans])
    is_allowed = ~np.isin(latest.arrays["signatures"], excluded)
    multiplicities = latest.arrays["multiplicities"] * is_allowed
    return replace(latest, arrays=latest.arrays | {"multiplicities": multiplicities})


def _draw_multiplicities(site: Site) -> np.ndarray:
    """Return how often each draw uses each row. Retained rows below the minimum are not used."""
    holdout = site.partition.unrequested_mask & site.partition.holdout_mask
    if not site.protection.meets_minimum(site.retained):
        return holdout[None]
    draws = [site.resample_indices(site.retained, seed).numpy() for seed in range(DRAW_COUNT)]
    counts = np.stack([np.bincount(draw, minlength=len(holdout)) for draw in draws]) + holdout
    return np.unique(counts, axis=0)


class _RowMatcher:
    """Finds the planned row of each item of the data sets that one message's handler uses."""

    def __init__(self, plan: TrainingPlan, config: DataConfig) -> None:
        self.plan, self.signatures = plan, plan.arrays["signatures"]
        self.compute_signatures = partial(
            compute_item_signatures, identity=plan.settings.identity, config=config
        )
        self.rows_by_dataset: dict[int, tuple[Any, np.ndarray]] = {}  # the reference keeps its id

    def match_items(self, dataset: Any, indices: np.ndarray) -> np.ndarray:
        """Return the row of each item at the sorted `indices`, or UNKNOWN."""
        if id(dataset) in self.rows_by_dataset:
            return self.rows_by_dataset[id(dataset)][1][indices]
        is_holdout = self.plan.arrays["is_holdout"]
        for rows in (np.flatnonzero(~is_holdout), np.flatnonzero(is_holdout)):
            is_whole = hasattr(dataset, "__len__") and len(dataset) == len(rows)
            if is_whole and self._has_rows(dataset, np.arange(len(rows)), rows):
                self.rows_by_dataset[id(dataset)] = dataset, rows
                return rows[indices]
            if len(indices) == len(rows) and self._has_rows(dataset, indices, rows):
                return rows  # a sampler selects them from a larger data set
        # Without exclusions, a missed row costs only its watermark, so a few items can decide.
        probes = indices[_spread_positions(len(indices))]
        if self.plan.settings.is_restricted or (self._look_up(dataset, probes) != UNKNOWN).any():
            return self._look_up(dataset, indices)
        return np.full(len(indices), UNKNOWN)

    def _has_rows(self, dataset: Any, indices: np.ndarray, rows: np.ndarray) -> bool:
        """Return whether the items at `indices` are `rows`, judging by a sample of them."""
        excluded = np.flatnonzero(self.plan.is_excluded[rows])
        positions = np.union1d(
            _spread_positions(len(rows)),
            excluded[_spread_positions(len(excluded), MAX_EXCLUDED_PROBE_COUNT)],
        )
        signatures = self.compute_signatures(dataset, indices[positions])
        return np.array_equal(signatures, self.signatures[rows[positions]])

    def _look_up(self, dataset: Any, indices: np.ndarray) -> np.ndarray:
        """Read every item at `indices`. Among rows with one signature, an excluded one counts."""
        order = np.argsort(~self.plan.is_excluded, kind="stable")
        row_by_signature = pd.Series(order, self.signatures[order])
        row_by_signature = row_by_signature[~row_by_signature.index.duplicated()]
        signatures = self.compute_signatures(dataset, indices)
        return row_by_signature.reindex(signatures, fill_value=UNKNOWN).to_numpy()


def _spread_positions(length: int, count: int = PROBE_COUNT) -> np.ndarray:
    return np.linspace(0, length - 1, min(count, length)).astype(int)
