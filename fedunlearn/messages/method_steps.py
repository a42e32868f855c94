"""The queries that run a method's code on clients, with any JSON values and tensors."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic_core import PydanticSerializationError, to_json

from fedunlearn.core.config.fields import define_record
from fedunlearn.core.errors import InputError
from fedunlearn.messages.base import Query
from fedunlearn.numerics.models.weights import Weights
from fedunlearn.numerics.training.optimizers import LocalTrainingConfig

TENSOR_KEY = "__tensor__"


def encode_arguments(arguments: Mapping[str, Any]) -> tuple[str, Weights | None]:
    """Split `arguments` into JSON text, and the tensors that the text refers to by key."""
    tensors: Weights = {}

    def encode_value(value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{type(value).__name__} is neither a JSON value nor a tensor")
        # A clone, because safetensors rejects tensors that share storage.
        tensors[key := f"argument/{len(tensors)}"] = value.detach().clone()
        return {TENSOR_KEY: key}

    try:
        return to_json(arguments, fallback=encode_value).decode(), tensors or None
    except (TypeError, PydanticSerializationError) as error:
        raise InputError(
            f"Cannot send the arguments {list(arguments)}: {error}.",
            code="unserializable-arguments",
        ) from None


@define_record
class ClientStep(Query):
    """Start from `weights`, and run code that takes the encoded `arguments`."""

    weights: Weights
    local_config: LocalTrainingConfig
    seed: int
    arguments: str = "{}"
    tensors: Weights | None = None

    def decode_arguments(self, device: torch.device) -> dict[str, Any]:
        """Invert `encode_arguments`, and move the tensors to `device`."""

        def decode_value(value: dict[str, Any]) -> object:
            is_tensor = self.tensors and TENSOR_KEY in value
            return (self.tensors or {})[value[TENSOR_KEY]].to(device) if is_tensor else value

        return json.loads(self.arguments, object_hook=decode_value)


@define_record
class MethodStep(ClientStep):
    """Run `handle_step` of the registered method with the settings `method`."""

    kind: ClassVar[str] = "train.method_step"
    for_target_clients: ClassVar[bool] = True
    method: dict[str, Any]
    import_path: str | None = None  # of the method's class, unless it is built in


@define_record
class FunctionStep(ClientStep):
    """Call `function(model, batches, **arguments)`, given by its import path."""

    function: str


@define_record
class ForgetStep(FunctionStep):
    """Call the function on a client's forget rows."""

    kind: ClassVar[str] = "train.forget_step"
    for_target_clients: ClassVar[bool] = True


@define_record
class RetainedStep(FunctionStep):
    """Call the function on a client's retained rows."""

    kind: ClassVar[str] = "train.retained_step"
