"""`checks.probe`: rows, such as a known backdoor's, whose labels must no longer be predicted."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedunlearn.core.check_results import Check, Status, evaluate_threshold
from fedunlearn.core.config.schema import IMAGE_SETS
from fedunlearn.core.errors import InputError
from fedunlearn.core.intervals import compute_wilson_interval
from fedunlearn.data import builtin, sources
from fedunlearn.data.client_dataset import ClientDataset
from fedunlearn.data.npz import read_arrays
from fedunlearn.data.targets import decode_targets
from fedunlearn.federation.server.federation import Federation
from fedunlearn.federation.server.local_data import LocalData
from fedunlearn.federation.server.schema_validation import validate_server_dataset
from fedunlearn.numerics.models.weights import Weights
from fedunlearn.unlearning.checks.evaluation import compute_z_score
from fedunlearn.unlearning.checks.server_evaluation import evaluate_on_server

TITLE = "Probe rows that are still given their label"
FAILURE_NOTE = "The pattern remains. A retained client may have it too. Try method=auto."
NO_POWER_NOTE = "The original model did not predict them either, so this shows nothing."


def build_probe_check(
    local_data: LocalData, federation: Federation, original: Weights | None
) -> Callable[[Weights], Check] | None:
    """Return a function that checks weights on the probe rows, or None if there is no probe.

    A pass is downgraded to inconclusive unless the `original` model fails the check.
    """
    config = local_data.config.checks
    if config.probe is None:
        return None
    rows = _read_probe_rows(local_data, federation, Path(config.probe).expanduser())

    def evaluate_probe(weights: Weights) -> Check:
        statistics = evaluate_on_server(local_data, federation, rows, [weights], [])
        accuracy = compute_wilson_interval(
            statistics.correct_count,
            statistics.holdout_count,
            compute_z_score(config),
            statistics.correct_pairs,
        )
        limits = None, config.probe_rate
        return evaluate_threshold("probe", TITLE, accuracy, limits, config.resolution, FAILURE_NOTE)

    has_power = original is None or evaluate_probe(original).status is Status.FAIL

    def check_probe(weights: Weights) -> Check:
        check = evaluate_probe(weights)
        if check.status is Status.PASS and not has_power:
            return replace(check, status=Status.INCONCLUSIVE, note=NO_POWER_NOTE)
        return check

    return check_probe


def _read_probe_rows(local_data: LocalData, federation: Federation, path: Path) -> ClientDataset:
    data, spec = local_data.config.data, federation.spec
    rows = decode_targets(
        sources.read_data_source(path, data, "checks.probe").split_holdout(0, 0), spec.task.name
    )
    validate_server_dataset(rows, spec, "checks.probe")
    if (rows := rows.align_to_spec(spec)).y.min() < 0:
        raise InputError(
            "checks.probe has a label for which the model has no class.", code="unknown-label"
        )
    if data.name in IMAGE_SETS and (
        path.is_dir() or read_arrays(path, ["x"])["x"].dtype == np.uint8
    ):
        pixels = 255 * rows.x[np.arange(len(rows))].transpose(0, 2, 3, 1)
        return replace(rows, x=builtin.normalize_pixels(data.name, pixels))
    return rows
