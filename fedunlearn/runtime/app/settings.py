"""Derive `train` settings from an app's config, for the rounds that fedunlearn runs itself."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fedunlearn.core.config.fields import build_record
from fedunlearn.core.config.schema import TrainConfig
from fedunlearn.core.errors import InputError

SETTING_BY_KEY = {
    **{key: key for key in ("optimizer", "lr", "momentum", "weight_decay", "batch_size")},
    **{key: key for key in ("epochs", "proximal_mu")},
    "learning_rate": "lr",
    "local_epochs": "epochs",
}


def get_setting_name(key: str) -> str | None:
    """Return the `train` setting that the config key `key` names, or None."""
    return SETTING_BY_KEY.get(key.replace("-", "_"))


def select_train_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the valid `train` settings in `config`. The other values concern the app alone."""
    settings = {}
    for key, value in config.items():
        if name := get_setting_name(key):
            with suppress(InputError):
                values = {name: value.lower() if isinstance(value, str) else value}
                settings[name] = getattr(build_record(TrainConfig, values), name)
    return settings
