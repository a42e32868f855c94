"""Record in a new run's spec how its model treats tokens and keyword inputs."""

from dataclasses import replace

from torch import Tensor, nn

from fedunlearn.core.config.schema import ModelSpec
from fedunlearn.core.errors import InputError, format_list
from fedunlearn.numerics.models import token_probe
from fedunlearn.numerics.models.packing import MASK, TOKENS
from fedunlearn.numerics.models.validation import compute_output_shape
from fedunlearn.numerics.tasks.registry import get_task_class


def configure_tokens(model: nn.Module, example: Tensor, spec: ModelSpec) -> ModelSpec:
    """Return `spec` with the label alignment and the padding side that fit `model`."""
    if not spec.fields:
        return spec
    has_token_targets = get_task_class(spec.task.name).has_token_targets
    if has_token_targets:
        token_probe.reject_encoder_decoder(model)
    compute_output_shape(model, example, spec)  # the probes need a model that runs
    if ignored := token_probe.find_ignored_inputs(model, example):
        raise InputError(
            f"The model accepts the inputs {format_list(ignored)} in **kwargs, and ignores them."
            " Remove them from the inputs. A completion_mask belongs beside input_ids in a dict"
            " item, and not in data.input.",
            code="ignored-inputs",
        )
    if not {TOKENS, MASK} <= {field.name for field in spec.fields if not field.shape}:
        return spec
    if not has_token_targets:
        return replace(spec, right_padding=token_probe.ignores_right_padding(model, example))
    language = token_probe.infer_language_task(model, example)
    task = replace(
        spec.task,
        predicts_next_token=language.predicts_next_token,
        virtual_token_count=language.virtual_token_count,
    )
    vocabulary_size = token_probe.get_vocabulary_size(model)
    return replace(spec, task=task, right_padding=True, vocabulary_size=vocabulary_size)
