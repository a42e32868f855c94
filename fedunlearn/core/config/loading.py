"""Build a validated `Config` from plain Python values."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from os import PathLike, fspath
from typing import Any

from fedunlearn.core.config.fields import build_record
from fedunlearn.core.config.method_registry import CUSTOM_METHOD, DEFAULT_METHOD, build_method
from fedunlearn.core.config.schema import MODELS, SUPPLIED_MODEL, Config
from fedunlearn.core.config.stored_settings import flatten_settings
from fedunlearn.core.config.task_settings import TASKS, parse_task_spec
from fedunlearn.core.config.user_functions import get_function_name
from fedunlearn.core.errors import build_unknown_name_error

NAMED_SECTIONS = ("data", "partition", "model", "task", "method", "engine")


def load_config(layers: Iterable[Mapping[str, Any]]) -> tuple[Config, frozenset[str]]:
    """Merge `layers`, and return the config and the dotted keys that they set.

    Later layers override earlier ones. As on the command line, `engine="ray"` is short for
    `engine={"name": "ray"}`.
    """
    values: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            if key in ("method", "task") and callable(value):
                value = {"_target_": value}
            if key in NAMED_SECTIONS and isinstance(value, str):
                value = {"name": value}
            if isinstance(value, Mapping):
                section = {
                    name: fspath(item) if isinstance(item, PathLike) else item
                    for name, item in value.items()
                }
                if key == "task":
                    section = _serialize_task(section)
                implied = {"name": CUSTOM_METHOD} if "_target_" in section else {}
                value = {**({} if key == "method" else values.get(key, {})), **implied, **section}
            values[key] = value
    explicit_keys = frozenset(flatten_settings(values))
    defaults = flatten_settings(asdict(Config()))
    for key in explicit_keys - defaults.keys():
        if not key.startswith(("model.", "task.", "method.", "settings", "request.samples")):
            raise build_unknown_name_error("setting", key, defaults)
    name = values.setdefault("model", {}).setdefault("name", MODELS[0])
    if name not in (*MODELS, SUPPLIED_MODEL):
        raise build_unknown_name_error("model", name, MODELS)
    values["task"] = {"name": TASKS[0]} | values.get("task", {})
    parse_task_spec(values["task"])
    values["method"] = build_method({"name": DEFAULT_METHOD, **values.get("method", {})})
    return build_record(Config, values), explicit_keys


def _serialize_task(values: dict[str, Any]) -> dict[str, Any]:
    """Convert the `task` section to values that can be stored and sent to clients."""
    if callable(values.get("_target_")):
        values["_target_"] = get_function_name(values["_target_"])
    if isinstance(weights := values.get("class_weights"), Mapping):
        values["class_weights"] = {str(label): float(weight) for label, weight in weights.items()}
    elif hasattr(weights, "tolist"):
        values["class_weights"] = weights.tolist()  # type: ignore[union-attr]
    return values
