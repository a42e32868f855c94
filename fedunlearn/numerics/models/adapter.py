"""Forward hooks that make any model take one input tensor and return one output tensor."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fedunlearn.numerics.models import packing
from fedunlearn.numerics.models.packing import MASK, TOKENS, Field
from fedunlearn.numerics.tasks.classification import expand_binary_logit

ATTRIBUTE = "_fedunlearn_adapter"
OUTPUT_KEYS = ("logits", "out")  # of Hugging Face's models, and torchvision's for segmentation


@dataclass
class Adapter:
    """The state and the hooks of a model's input and output adaptation."""

    fields: Sequence[Field]
    is_classifier: bool
    is_bundled: bool  # the model takes all inputs as one dict or tuple
    accepts_mask: bool
    output_activation: str | None = None  # `sigmoid` or `softmax`, which is inverted
    enabled: bool = True

    def unpack_arguments(
        self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Unpack the packed rows in `args[0]` into the arguments of the model's `forward`."""
        if not (self.enabled and self.fields):
            return None
        values = packing.unpack_inputs(self.fields, args[0], next(model.parameters()).dtype)
        pad_token_id = getattr(getattr(model, "config", None), "pad_token_id", None)
        if pad_token_id and {TOKENS, MASK} <= values.keys():
            # a classifier locates the end of a sequence by this token
            values[TOKENS] = values[TOKENS].masked_fill(values[MASK] == 0, pad_token_id)
        if not self.accepts_mask:
            values.pop(MASK, None)
        if self.fields[0].name.isdecimal():
            return ((tuple(values.values()),) if self.is_bundled else tuple(values.values())), {}
        return ((values,), {}) if self.is_bundled else ((), values)

    def convert_output(self, model: nn.Module, args: Any, output: Any) -> Any:
        """Extract the logits from `output`, and expand a classifier's single logit to two."""
        if not self.enabled:
            return None
        logits = extract_logits(output)
        if self.output_activation:
            logits = convert_to_logits(logits, self.output_activation)
        if not isinstance(logits, Tensor):
            return logits
        if not logits.ndim:  # a final `squeeze()` has removed the axis of a single row
            logits = logits[None]
        return expand_binary_logit(logits) if self.is_classifier else logits


def attach_adapter(
    model: nn.Module,
    fields: Sequence[Field],
    is_classifier: bool,
    output_activation: str | None = None,
) -> Callable[[], None]:
    """Register the adapter's hooks on `model`, and return a function that removes them."""
    parameters = inspect.signature(model.forward, annotation_format=Format.FORWARDREF).parameters
    field_names = [field.name for field in fields]
    is_variadic = any(
        parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        for parameter in parameters.values()
    )
    if field_names and field_names[0].isdecimal():
        is_bundled = len(parameters) == 1 and len(field_names) > 1 and not is_variadic
    else:
        is_bundled = not is_variadic and parameters.keys().isdisjoint(field_names)
    accepts_mask = is_bundled or is_variadic or MASK in parameters
    adapter = Adapter(fields, is_classifier, is_bundled, accepts_mask, output_activation)
    vars(model)[ATTRIBUTE] = adapter
    hooks = [model.register_forward_hook(adapter.convert_output, prepend=True)]
    if fields:
        hooks.append(model.register_forward_pre_hook(adapter.unpack_arguments, with_kwargs=True))

    def detach_adapter() -> None:
        for hook in hooks:
            hook.remove()
        del vars(model)[ATTRIBUTE]

    return detach_adapter


def get_adapter(model: nn.Module) -> Adapter | None:
    """Return the adapter attached to `model`, or None."""
    return vars(model).get(ATTRIBUTE)


def get_input_fields(model: nn.Module) -> Sequence[Field]:
    """Return the fields of the model's packed rows, which are none for a plain tensor input."""
    return adapter.fields if (adapter := get_adapter(model)) else ()


def set_adapter_enabled(model: nn.Module, enabled: bool) -> bool:
    """Enable or disable the model's adapter, and return the previous state.

    With the adapter disabled, the model has its original inputs and outputs.
    """
    adapter = get_adapter(model) or Adapter((), False, False, False)
    was_enabled, adapter.enabled = adapter.enabled, enabled
    return was_enabled


@contextmanager
def toggle_adapter(model: nn.Module, enabled: bool) -> Iterator[None]:
    """Enable or disable the model's adapter inside the block."""
    was_enabled = set_adapter_enabled(model, enabled)
    try:
        yield
    finally:
        set_adapter_enabled(model, was_enabled)


def convert_to_logits(probabilities: Tensor, activation: str) -> Tensor:
    """Invert a final `sigmoid` or `softmax`. A saturated probability gives a finite logit."""
    limits = torch.finfo(probabilities.dtype)
    if activation == "softmax":
        return probabilities.clamp(min=limits.tiny).log()
    clamped = probabilities.clamp(limits.eps, 1 - limits.eps)
    return clamped.log() - (1 - clamped).log()


def extract_logits(output: Any) -> Any:
    """Return the logits in a structured model output, or else `output` unchanged."""
    if isinstance(output, torch.Tensor):
        return output
    if isinstance(output, Mapping):
        return next((output[key] for key in OUTPUT_KEYS if key in output), output)
    return getattr(output, "logits", output)
