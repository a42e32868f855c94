"""Measure how a model treats tokens, by calling it on a synthetic row."""

import inspect
import math
from annotationlib import Format
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedunlearn.core.errors import InputError
from fedunlearn.numerics.models import adapter, packing
from fedunlearn.numerics.models.batching import use_eval_mode
from fedunlearn.numerics.models.packing import MASK, TOKENS, Field
from fedunlearn.numerics.models.precision import is_half_precision, upcast_model
from fedunlearn.numerics.models.weights import copy_model
from fedunlearn.numerics.tasks.base import IGNORED
from fedunlearn.numerics.tasks.language import Language

TOLERANCE = 1e-5  # relative to the largest output; above the rounding error of float32


def infer_language_task(model: nn.Module, example: Tensor) -> Language:
    """Return the task that pairs the model's logits with their labels.

    `model` has an adapter, and `example` holds packed rows. The model is causal if no logit
    depends on a later token. A causal model predicts the next token, unless its built-in loss shows
    it to be a token classifier.
    """
    fields = adapter.get_input_fields(model)
    with _use_probe_model(model) as model:
        inputs = _unpack_first_row(model, example)
        token_count = inputs[TOKENS].shape[1]
        inputs[TOKENS] = torch.arange(token_count).to(inputs[TOKENS])[None] % 2
        if MASK in inputs:
            inputs[MASK] = torch.ones_like(inputs[MASK])
        logits = _call_model(model, inputs)
        if logits.ndim != 3 or logits.shape[1] < token_count or token_count < 2:
            return Language()
        virtual_token_count = logits.shape[1] - token_count
        if virtual_token_count:
            shorter = _try_call_model(model, _resize_sequences(fields, inputs, -1))
            if shorter is None or shorter.shape != logits[:, 1:].shape:
                return Language()  # the second axis does not count tokens
        changed_tokens = inputs[TOKENS].clone()
        changed_tokens[:, -1] = 1 - changed_tokens[:, -1]
        changed = _call_model(model, inputs | {TOKENS: changed_tokens})
        is_causal = _are_close(logits[:, :-1], changed[:, :-1])
        shifts_labels = _detect_label_shift(model, inputs, logits)
    if shifts_labels and not is_causal:
        raise InputError(
            "The model's loss predicts the next token, but its logits depend on that token. Make"
            " its attention causal, as is_decoder=True does in a Hugging Face config.",
            code="non-causal-attention",
        )
    classifies_tokens = shifts_labels is False and get_vocabulary_size(model) != logits.shape[2]
    return Language(is_causal and not classifies_tokens, virtual_token_count)


def reject_encoder_decoder(model: nn.Module) -> None:
    """Raise InputError for a model that translates one sequence into another."""
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        raise InputError(
            "task=language does not support an encoder-decoder model (config.is_encoder_decoder),"
            " whose labels are a second sequence. Use a causal model, with prompt and answer in"
            " input_ids and a completion_mask.",
            code="encoder-decoder-unsupported",
        )


def get_vocabulary_size(model: nn.Module) -> int:
    """Return the number of input tokens that the model declares, or 0 if it declares none."""
    return getattr(getattr(model, "config", None), "vocab_size", 0)


def ignores_right_padding(model: nn.Module, example: Tensor) -> bool:
    """Return whether padding after a row's tokens leaves the model's output unchanged.

    A model that reads its last position does not, and needs its padding on the left.
    """
    fields = adapter.get_input_fields(model)
    with _use_probe_model(model) as model:
        inputs = _unpack_first_row(model, example)
        inputs[TOKENS] = torch.ones_like(inputs[TOKENS])
        unpadded = _resize_sequences(fields, inputs, -1)
        padded = _resize_sequences(fields, unpadded, 1)
        return _are_close(_try_call_model(model, unpadded), _try_call_model(model, padded))


def find_ignored_inputs(model: nn.Module, example: Tensor) -> list[str]:
    """Return the keywords that no layer names, and without which the output is the same."""
    parameter_names = {
        name
        for forward in {type(module).forward for module in model.modules()}
        for name in inspect.signature(forward, annotation_format=Format.FORWARDREF).parameters
    }
    names = [field.name for field in adapter.get_input_fields(model) if not field.name.isdecimal()]
    expected_names = {*parameter_names, MASK, "token_type_ids"}  # tokenizer defaults
    if not (candidates := [name for name in names if name not in expected_names]):
        return []
    ignored = []
    with _use_probe_model(model) as model:
        inputs = _unpack_first_row(model, example)
        expected = adapter.extract_logits(_call_unadapted(model, inputs))
        for name in candidates:
            output = _call_unadapted(model, {key: inputs[key] for key in inputs if key != name})
            if _are_close(expected, adapter.extract_logits(output)):
                ignored.append(name)
    return ignored


@contextmanager
def _use_probe_model(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the model in eval mode, or a float32 copy if it has half-precision weights."""
    if any(map(is_half_precision, model.parameters())):
        model = upcast_model(copy_model(model))
    with torch.no_grad(), use_eval_mode(model):
        yield model


def _detect_label_shift(model: nn.Module, inputs: dict[str, Tensor], logits: Tensor) -> bool | None:
    """Return whether the model's built-in loss shifts its `labels`, or None if that is unknown."""
    labels = torch.full_like(inputs[TOKENS], IGNORED)
    labels[:, -1] = 0
    loss = getattr(_call_unadapted(model, inputs | {"labels": labels}), "loss", None)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        return None
    shifted, unshifted = (
        math.isclose(loss.item(), -log_probability, rel_tol=TOLERANCE)
        for log_probability in logits[0, -2:].log_softmax(1)[:, 0].tolist()
    )
    return None if shifted == unshifted else shifted


def _unpack_first_row(model: nn.Module, example: Tensor) -> dict[str, Tensor]:
    parameter = next(model.parameters())
    row = example[:1].to(parameter.device)
    return packing.unpack_inputs(adapter.get_input_fields(model), row, parameter.dtype)


def _resize_sequences(
    fields: Sequence[Field], inputs: dict[str, Tensor], step_count: int
) -> dict[str, Tensor]:
    """Append `step_count` steps of zeros to each sequence. A negative count removes steps."""
    return inputs | {
        field.name: F.pad(inputs[field.name], (0, 0) * len(field.shape) + (0, step_count))
        for field in fields
        if field.sequence
    }


def _call_model(model: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
    fields = adapter.get_input_fields(model)
    return model(packing.pack_inputs(fields, [inputs[field.name] for field in fields]))


def _try_call_model(model: nn.Module, inputs: dict[str, Tensor]) -> Tensor | None:
    """Return the model's output, or None if it rejects the length of `inputs`."""
    try:
        return _call_model(model, inputs)
    except Exception:  # the user's model may raise anything
        return None


def _call_unadapted(model: nn.Module, keywords: dict[str, Tensor]) -> object:
    """Return the model's unadapted output for `keywords`, or None if it rejects them."""
    try:
        with adapter.toggle_adapter(model, enabled=False):
            return model(**keywords)
    except Exception:  # the user's model may raise anything
        return None


def _are_close(expected: object, actual: object) -> bool:
    if not (isinstance(expected, Tensor) and isinstance(actual, Tensor)):
        return False
    if expected.shape != actual.shape:
        return False
    scale = expected.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(expected, actual, 0, TOLERANCE * scale, equal_nan=True)
