"""Conversion of what earlier formats of the run directory stored to the current format.

A field that a later format added needs no conversion if its default holds for the earlier ones.
The names and values here are those of the earlier formats, so they never change.
"""

from pathlib import Path
from typing import Any

import numpy as np


def has_checksum(format_version: int) -> bool:
    """Return whether `run.json` has the key `seal` in this format."""
    return format_version >= 3


def upgrade_manifest(content: dict[str, Any], checksum: str) -> None:
    """Add to a parsed `run.json` the values that formats 1 and 2 implied."""
    content["config"]["train"].setdefault("marks", 0)
    content["config"].setdefault("task", {"name": "classification"})
    content.setdefault("key", checksum[:32])


def upgrade_ledger_line(content: dict[str, Any]) -> None:
    """Remove the sums of formats 1 and 2 from a parsed ledger line, and mark a missing nonce."""
    content.setdefault("nonce", "")
    for statistics_key in ("tally_before", "tally_after"):
        for sum_name in ("movement", "loss_gap", "loss_variance"):
            content.get(statistics_key, {}).pop(sum_name, None)


def upgrade_training_record(arrays: dict[str, np.ndarray]) -> None:
    """Add to a client's stored training record the array that early records lack."""
    arrays.setdefault("late", np.zeros(len(arrays["id"]), bool))


def move_derived_files(run_directory: Path, format_version: int) -> None:
    """Move into `derived/` the directories that formats 1 and 2 kept at the top level."""
    if format_version >= 3:
        return
    for pattern in ("round-history", "experiment-models", "curvature-*"):
        for path in list(run_directory.glob(pattern)):
            (run_directory / "derived").mkdir(exist_ok=True)
            path.rename(run_directory / "derived" / path.name)
