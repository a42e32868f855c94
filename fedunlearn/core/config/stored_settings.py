"""The settings that a run stores, and those of them that later commands may change."""

import shlex
from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from fedunlearn.core.config.defaults import apply_optimizer_defaults
from fedunlearn.core.config.fields import build_record
from fedunlearn.core.config.model_settings import AUTO_MODEL, NEWTON
from fedunlearn.core.config.schema import Config
from fedunlearn.core.errors import InputError

# These decide the trained model.
IMMUTABLE_SECTIONS = ("seed", "data", "partition", "model", "task", "train")
STORED_SECTIONS = (*IMMUTABLE_SECTIONS, "engine", "privacy", "checks")
PATH_KEYS = ("root", "path", "test")
MUTABLE_KEYS = (
    *(f"data.{key}" for key in (*PATH_KEYS, "download", "encoding", "date_format", "image_range")),
    "data.mask_255",
    "train.quorum",
    "train.snapshot",
)


def flatten_settings(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested `values` into one dict with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        nested = isinstance(value, Mapping)
        flat |= flatten_settings(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


def get_stored_settings(config: Config) -> dict[str, Any]:
    """Return the sections of `config` that `run.json` stores, as plain values."""
    return {
        section: values for section, values in asdict(config).items() if section in STORED_SECTIONS
    }


def get_immutable_settings(
    stored: Mapping[str, Any], sections: Collection[str] = IMMUTABLE_SECTIONS
) -> dict[str, Any]:
    """Return the settings in `sections` that cannot change, by dotted key."""
    flat = flatten_settings({section: stored[section] for section in sections if section in stored})
    return {key: value for key, value in flat.items() if key not in MUTABLE_KEYS}


def resolve_paths(config: Config) -> Config:
    """Return `config` with absolute paths, so that the run works from any directory."""
    paths = {key: getattr(config.data, key) for key in PATH_KEYS}
    absolute = {key: str(Path(path).expanduser().resolve()) for key, path in paths.items() if path}
    engine = replace(
        config.engine, deployment=str(Path(config.engine.deployment).expanduser().resolve())
    )
    return replace(config, data=replace(config.data, **absolute), engine=engine)  # type: ignore[arg-type]


def merge_stored_settings(
    stored: Mapping[str, Any],
    config: Config,
    explicit_keys: Collection[str],
    is_training: bool,
    is_adopted: bool,
) -> Config:
    """Return `config` with the `stored` sections, overridden by its `explicit_keys`.

    Changing an immutable setting raises InputError, with two exceptions. If `is_training`,
    `train.rounds` may increase. If `is_adopted`, the `train` settings only describe the external
    training, so they may be corrected.
    """
    stored_config = build_record(Config, stored, "run")
    run_config = replace(config, **{section: getattr(stored_config, section) for section in stored})
    sections = get_stored_settings(run_config)
    old, new = flatten_settings(sections), flatten_settings(get_stored_settings(config))
    for key in explicit_keys:
        if (
            key not in new
            or new[key] == old.get(key)
            or (key, new[key]) == ("model.name", AUTO_MODEL)
        ):
            continue
        section, _, name = key.partition(".")
        if key == "train.rounds" and run_config.train.optimizer == NEWTON:
            continue  # Newton's method runs until it converges
        if is_training and key == "train.rounds":
            is_exception = new[key] > old[key]
        else:
            is_exception = is_adopted and section == "train"
        if section in IMMUTABLE_SECTIONS and key not in MUTABLE_KEYS and not is_exception:
            raise InputError(
                f"The run in {config.dir} has {key}={old.get(key)}, which cannot become"
                f" {new[key]}. Leave the setting out, or start a new run that leaves out the"
                f" same data: dir=NEW {shlex.quote(f'inherit_requests={config.dir}')}",
                code="immutable-setting",
            )
        sections[section][name] = new[key]
    merged = replace(config, **sections)
    if merged.train.optimizer != run_config.train.optimizer:
        return apply_optimizer_defaults(merged, explicit_keys)
    return merged
