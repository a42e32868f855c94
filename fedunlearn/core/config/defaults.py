"""Defaults that depend on other settings."""

from collections.abc import Collection
from dataclasses import fields, replace
from typing import Any

from fedunlearn.core.config.model_settings import (
    AUTO_MODEL,
    CONVEX_MODELS,
    NETWORK_MODEL,
    NEWTON,
    ConvexModelConfig,
)
from fedunlearn.core.config.schema import Config
from fedunlearn.core.config.task_settings import TASK_DEFINITIONS

OPTIMIZER_DEFAULTS: dict[str, dict[str, Any]] = {
    "adam": {"lr": 1e-3},
    "adamw": {"lr": 1e-3, "weight_decay": 0.01},
    "muon": {"lr": 0.02},
    NEWTON: {"marks": 0.0},  # an exact removal needs no watermarks
}
SOLVER_KEYS = ("train.optimizer", "train.rounds", "train.quorum", "train.snapshot")


def apply_task_defaults(config: Config, explicit_keys: Collection[str]) -> Config:
    """Return a new run's `config` with its task's defaults, except for `explicit_keys`."""
    train, task = config.train, TASK_DEFINITIONS[config.task["name"]]
    if "train.lr" not in explicit_keys:
        if task.optimizer and "train.optimizer" not in explicit_keys:
            train = replace(train, optimizer=task.optimizer)
        if task.sgd_lr and not config.privacy.epsilon:
            train = replace(train, lr=task.sgd_lr)  # Adam's default replaces it below
    if task.model and config.model["name"] == AUTO_MODEL:
        config = replace(config, model=config.model | {"name": task.model})
    config = replace(config, train=train)
    if _needs_network(config, explicit_keys):
        config = resolve_auto_model(config, explicit_keys, NETWORK_MODEL)
    return _apply_model_defaults(config, explicit_keys)


def resolve_auto_model(config: Config, explicit_keys: Collection[str], name: str) -> Config:
    """Return `config` with the model `name` and its defaults, unless it names a model already."""
    if config.model["name"] != AUTO_MODEL:
        return config
    config = replace(config, model=config.model | {"name": name})
    return _apply_model_defaults(config, explicit_keys)


def find_local_training_keys(explicit_keys: Collection[str]) -> list[str]:
    """Return those of `explicit_keys` that configure local steps, or their aggregation."""
    keys = {key for key in explicit_keys if key.startswith("train.")}
    return sorted(keys - set(SOLVER_KEYS))


def _needs_network(config: Config, explicit_keys: Collection[str]) -> bool:
    """Return whether a setting has an effect only on a network, or on training by local steps."""
    has_local_steps = config.train.optimizer != NEWTON and (
        "train.optimizer" in explicit_keys or find_local_training_keys(explicit_keys)
    )
    return bool(
        has_local_steps
        or config.train.snapshot
        or config.privacy.epsilon
        or config.audit.studies
        or config.model.keys() - {setting.name for setting in fields(ConvexModelConfig)}
    )


def _apply_model_defaults(config: Config, explicit_keys: Collection[str]) -> Config:
    """Select Newton's method for a convex model. Under a privacy budget, it trains by DP-SGD."""
    is_default = "train.optimizer" not in explicit_keys and not config.privacy.epsilon
    if is_default and config.model["name"] in CONVEX_MODELS:
        config = replace(config, train=replace(config.train, optimizer=NEWTON))
    return apply_optimizer_defaults(config, explicit_keys)


def apply_optimizer_defaults(config: Config, explicit_keys: Collection[str]) -> Config:
    """Return `config` with its optimizer's defaults, except for `explicit_keys`."""
    defaults = OPTIMIZER_DEFAULTS.get(config.train.optimizer, {})
    changes = {key: value for key, value in defaults.items() if f"train.{key}" not in explicit_keys}
    return replace(config, train=replace(config.train, **changes))
