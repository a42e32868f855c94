"""Encode plain Python values, configs and arrays as JSON and tensors, without pickling."""

import math
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord

from fedunlearn.messages import serialization
from fedunlearn.numerics.models.weights import Weights


def encode_value(value: Any, tensors: Weights | None = None) -> Any:
    """Return `value` as JSON, and add its arrays to `tensors`. Raise TypeError for other types."""

    def encode(item: Any) -> Any:
        return encode_value(item, tensors)

    match value:
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case None | bool() | int() | float() | str():
            return value
        case bytes():
            return {"bytes": value.hex()}
        case list():
            return list(map(encode, value))
        case tuple():
            return {"tuple": list(map(encode, value))}
        case ConfigRecord():
            return {"config": {key: encode(item) for key, item in value.items()}}
        case ArrayRecord():
            return {"arrays": encode(serialization.from_array_record(value))}
        case dict():
            return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
        case np.ndarray() | np.generic():
            return {"numpy": encode(torch.tensor(np.asarray(value)))}
        case torch.Tensor() if tensors is not None:
            tensors[key := str(len(tensors))] = value.detach().cpu().clone().contiguous()
            return {"tensor": key}
    raise TypeError(f"Cannot encode a value of type {type(value).__name__}.")


def decode_value(encoded: Any, tensors: Weights | None = None) -> Any:
    """Return the value that `encode_value` has encoded."""

    def decode(item: Any) -> Any:
        return decode_value(item, tensors)

    match encoded:
        case list():
            return list(map(decode, encoded))
        case {"float": text}:
            return float(text)
        case {"bytes": text}:
            return bytes.fromhex(text)
        case {"tuple": items}:
            return tuple(decode(items))
        case {"config": items}:
            return ConfigRecord({key: decode(item) for key, item in items.items()})
        case {"arrays": weights}:
            return ArrayRecord(decode(weights))
        case {"dict": pairs}:
            return dict(decode(pairs))
        case {"numpy": tensor}:
            return decode(tensor).numpy()
        case {"tensor": key} if tensors is not None:
            return tensors[key].clone()
    return encoded
