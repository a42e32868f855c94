"""Convert the request arguments of `Run`'s methods to settings."""

from collections.abc import Mapping
from os import PathLike, fspath
from typing import Any

import pandas as pd

from fedunlearn.core.errors import InputError


def build_request_settings(
    clients: Any,
    classes: Any,
    samples: Any,
    subject_ids: Any,
    ticket: str | None = None,
    corrected: bool = False,
) -> dict[str, Any]:
    """Return the section `request`, with names and ids as text and paths as strings."""
    if isinstance(samples, Mapping):
        samples = {
            str(name): [str(sample_id).strip() for sample_id in convert_to_list(ids)]
            for name, ids in samples.items()
        }
    elif isinstance(samples, str | PathLike):
        samples = fspath(samples)
    elif samples is not None:
        raise InputError(
            "samples must be a CSV file, or a dict of each client's ids.",
            code="invalid-samples-argument",
        )
    names = list(map(str, convert_to_list(clients)))
    request: dict[str, Any] = {
        "clients": names,
        "classes": convert_to_list(classes),
        "samples": samples,
    }
    if isinstance(subject_ids, str | PathLike):
        request["subject_ids"] = fspath(subject_ids)
    elif isinstance(subject_ids, Mapping | pd.DataFrame):
        raise InputError(
            "subject_ids must be a list of ids, or a sample list's path. Give ids by client as"
            " samples.",
            code="invalid-subject-ids-argument",
        )
    elif subject_ids is not None:
        request["subject_ids"] = list(map(str, convert_to_list(subject_ids)))
    request |= {"corrected": corrected}
    return request if ticket is None else request | {"ticket": ticket}


def convert_to_list(values: Any) -> list[Any]:
    """Return `values` as a list. A single name, number or function becomes a list of one."""
    values = values.tolist() if hasattr(values, "tolist") else values
    return [values] if isinstance(values, str | int) or callable(values) else list(values)
