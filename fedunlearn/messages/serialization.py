"""Convert typed records to Flower's records, and wrap Flower's version-dependent interfaces."""

import json
import time
from collections.abc import Iterator
from dataclasses import fields
from functools import cache, lru_cache
from hashlib import sha256
from typing import Any

import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, Metadata, RecordDict
from flwr.common.constant import ErrorCode
from safetensors.torch import load, save

from fedunlearn.core.config.fields import get_type_adapter
from fedunlearn.core.errors import FAILED
from fedunlearn.numerics.models.weights import Weights

SERVER_NODE = 1
TTL_SECONDS = 10.0**8
OFFLINE_REASON = "went offline"
MAX_CONFIG_BYTES = 2**20  # Flower sends arrays in chunks, and any other record in one piece
_TENSOR_TYPES = (Weights, Weights | None, list[Weights])


def to_array_record(weights: Weights) -> ArrayRecord:
    """Convert `weights` to the form that Flower's `Strategy` uses, widening bfloat16 to float32."""
    return ArrayRecord(
        {
            name: tensor.float() if tensor.dtype == torch.bfloat16 else tensor
            for name, tensor in weights.items()
        }
    )


def from_array_record(arrays: ArrayRecord) -> Weights:
    """Convert the `arrays` of a Flower `Strategy` to weights."""
    return dict(arrays.to_torch_state_dict())


def _pack_tensors(weights: Weights) -> ArrayRecord:
    """Pack `weights` into one array, which is several times faster than an array for each."""
    # Names are numbered, because safetensors does not keep their order.
    data = save(
        {
            f"{index:06}{name}": tensor.detach().cpu().contiguous()
            for index, (name, tensor) in enumerate(weights.items())
        }
    )
    return ArrayRecord({"tensors": Array("uint8", (len(data),), "safetensors", data)})


def _unpack_tensors(arrays: Any) -> Weights:
    return {key[6:]: tensor for key, tensor in sorted(load(arrays["tensors"].data).items())}


def get_tensor_fields(record: Any) -> list[str]:
    """Return the names of the fields that hold tensors, of a record or a record class."""
    return list(_find_tensor_fields(record if isinstance(record, type) else type(record)))


@cache
def _find_tensor_fields(cls: Any) -> tuple[str, ...]:
    return tuple(item.name for item in fields(cls) if item.type in _TENSOR_TYPES)


def _iterate_weights(value: Any) -> Iterator[tuple[str, Weights]]:
    """Yield each dict of tensors in the record `value`, with the suffix of its key."""
    for name in get_tensor_fields(value):
        content = getattr(value, name)
        for index, weights in enumerate(content if isinstance(content, list) else [content]):
            if weights is not None:
                yield f"{name}.{index}", weights


def _dump_json(value: Any) -> bytes:
    return get_type_adapter(type(value)).dump_json(value, exclude=set(get_tensor_fields(value)))


def encode_record(value: Any, key: str) -> dict[str, ArrayRecord | ConfigRecord]:
    """Encode `value` under `key`: tensors as array records, and the other fields as JSON."""
    records: dict[str, ArrayRecord | ConfigRecord] = {
        f"{key}.{suffix}": _pack_tensors(weights) for suffix, weights in _iterate_weights(value)
    }
    text = _dump_json(value)
    if len(text) > MAX_CONFIG_BYTES:
        return records | {key: ArrayRecord({"json": Array("uint8", (len(text),), "json", text)})}
    return records | {key: ConfigRecord({"json": text})}


def compute_encoded_size(value: Any) -> int:
    """Return the bytes that the record `value` adds to a message, without encoding its tensors."""
    layouts = (
        tuple((name, tensor.shape, tensor.dtype) for name, tensor in weights.items())
        for _, weights in _iterate_weights(value)
    )
    return len("json") + len(_dump_json(value)) + sum(map(_compute_packed_size, layouts))


@lru_cache(maxsize=16)
def _compute_packed_size(layout: tuple[tuple[str, torch.Size, torch.dtype], ...]) -> int:
    tensors = {name: torch.zeros(shape, dtype=dtype) for name, shape, dtype in layout}
    return _pack_tensors(tensors).count_bytes()


def _get_json(record: Any) -> bytes:
    return record["json"].data if isinstance(record, ArrayRecord) else record["json"]


def decode_record[T](content: RecordDict, key: str, cls: type[T]) -> T:
    """Decode and validate the record of type `cls` under `key`."""
    # Not through `content.array_records`: its reference cycle would keep every reply in memory.
    values = json.loads(_get_json(content[key]))
    for item in fields(cls):  # type: ignore[arg-type]
        if item.type in _TENSOR_TYPES:
            weights_list: list[Weights] = []
            while (name := f"{key}.{item.name}.{len(weights_list)}") in content:
                weights_list.append(_unpack_tensors(content[name]))
            if weights_list:
                values[item.name] = weights_list if item.type == list[Weights] else weights_list[0]
    return cls(**values)


def hash_record(message: Message, key: str) -> bytes:
    """Return a hash of the type of `message`, and of its encoded record under `key`."""
    content: Any = message.content
    parts = [message.metadata.message_type.encode(), _get_json(content[key])]
    for name in sorted(name for name in content if name.startswith(f"{key}.")):
        parts += [name.encode(), content[name]["tensors"].data]
    return sha256(b"".join(sha256(part).digest() for part in parts)).digest()


def get_message_size(message: Message) -> int:
    """Return the size of the content of `message` in bytes."""
    if not message.has_content():
        return 0
    return sum(record.count_bytes() for record in message.content.values())


def create_message(content: RecordDict, node_id: int, message_type: str) -> Message:
    """Create a message to `node_id`, also outside a Flower run."""
    try:
        return Message(content, node_id, message_type)
    except RuntimeError:  # that constructor works only inside a run that Flower started
        metadata = Metadata(
            0, "", SERVER_NODE, node_id, "", "", time.time(), TTL_SECONDS, message_type
        )
        return Message(content=content, metadata=metadata)  # type: ignore[call-overload]


def create_error_reply(message: Message, reason: str, code: int = FAILED) -> Message:
    """Create the error reply to `message`."""
    return Message(Error(code, reason), reply_to=message)


def describe_flower_error(code: int) -> str:
    """Describe an error code of Flower's, for use after a client's name."""
    if code == ErrorCode.NODE_UNAVAILABLE:
        return OFFLINE_REASON
    return f"failed with Flower's error code {code}"


def assign_message_id(message: Message, serial: int) -> str:
    """Give a message its id, as a grid must. Flower has no public setter."""
    message.metadata.__dict__["_message_id"] = str(serial)
    return message.metadata.message_id
