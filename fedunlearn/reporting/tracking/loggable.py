"""Select what may be sent to a tracker, which can be on another machine.

Text from the user or the data is excluded: ids, client names, labels, columns, paths and messages.
"""

import re
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from secrets import token_hex
from typing import Any

from fedunlearn.core.check_results import get_worst_status
from fedunlearn.core.config.schema import Config
from fedunlearn.core.config.stored_settings import flatten_settings
from fedunlearn.core.results import Results
from fedunlearn.reporting.glossary import CHECK_GROUPS, OUTCOME_QUESTIONS

CHOICE_KEYS = ("name", "_target_", "device", "methods", "studies")  # their values name code
NESTED_KEY_PREFIXES = ("settings.", "data.backdoor.")  # the keys of other dicts may be user data
MAX_KEY_PART_LENGTH = 60  # MLflow limits a whole key to 250 characters


def sanitize_key(text: str) -> str:
    """Return `text` in the characters and the length that every tracker accepts."""
    sanitized = re.sub(r"[^\w.-]+", "_", text.lower(), flags=re.ASCII)
    return sanitized[-MAX_KEY_PART_LENGTH:].strip("_.") or "_"


def reserve_unique_key(key: str, used_keys: set[str]) -> str:
    """Return `key`, with a numeric suffix if it is in `used_keys`, and add the result to them."""
    numbered_keys = (f"{key}_{number}" for number in range(2, len(used_keys) + 2))
    unique_key = next(
        candidate for candidate in (key, *numbered_keys) if candidate not in used_keys
    )
    used_keys.add(unique_key)
    return unique_key


def get_loggable_settings(command: str, config: Config) -> dict[str, Any]:
    """Return the numeric, boolean and choice settings. Of the request, return only its size."""
    request = config.request
    values: dict[str, Any] = asdict(config) | {"method": config.method.to_values(), "request": {}}
    text_prefixes = ("train.",) if config.method.runs_user_code() else ("train.", "method.")
    settings = {
        key: value
        for key, value in flatten_settings(values).items()
        if key.count(".") <= 1 or key.startswith(NESTED_KEY_PREFIXES)
        if _is_numeric(value) or (value and (key.startswith(text_prefixes) or _is_choice(key)))
    }
    return settings | {
        "command": command,
        "request.client_count": len(request.clients),
        "request.class_count": len(request.classes),
        "request.names_samples": bool(request.samples or request.subject_ids),
        "request.fraction": request.fraction,
    }


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(map(_is_numeric, value))
    return isinstance(value, int | float)


def _is_choice(key: str) -> bool:
    return key.count(".") <= 1 and key.rpartition(".")[2] in CHOICE_KEYS


def get_run_name(command: str, run_directory: Path, settings: dict[str, Any]) -> str:
    """Return a unique name from the run directory's, without swept values that are private."""
    parts = run_directory.absolute().name.split(",")
    loggable_parts = [
        part for part in parts if "=" not in part or part.partition("=")[0] in settings
    ]
    timestamp = f"{datetime.now():%Y%m%d-%H%M%S}"
    return "-".join([*map(sanitize_key, loggable_parts), command, timestamp, token_hex(2)])


def get_loggable_results(results: Results) -> tuple[dict[str, float], dict[str, str]]:
    """Return the metrics and the check statuses, under keys such as `auto/checks/utility`."""
    metrics: dict[str, float | None] = {"max_epsilon": max(results.epsilon.values(), default=None)}
    statuses, model_names = {"outcome": "failed" if results.failed else "done"}, {"loss"}
    for model in results.models:
        # In an audit, the rest of the name identifies a client: "request 1: client north".
        name = reserve_unique_key(sanitize_key(model.name.partition(": ")[0]), model_names)
        keys = set[str]()
        for key, value in model.metrics.items():
            metrics[f"{name}/{reserve_unique_key(sanitize_key(key), keys)}"] = value
        if model.cost:
            metrics |= {f"{name}/cost/{key}": value for key, value in asdict(model.cost).items()}
        if model.error:
            statuses[f"{name}/verdict"] = "did not finish"
        for key in OUTCOME_QUESTIONS:
            if answer := getattr(model, key):
                statuses[f"{name}/{key}"] = answer.value
        for group in CHECK_GROUPS:
            if checks := getattr(model, group):
                statuses[f"{name}/{group}/verdict"] = get_worst_status(checks).value
            for check in checks or ():
                key = f"{name}/{reserve_unique_key(f'{group}/{sanitize_key(check.name)}', keys)}"
                metrics[key], statuses[f"{key}/verdict"] = check.value, check.status.value
    return {key: float(value) for key, value in metrics.items() if value is not None}, statuses
