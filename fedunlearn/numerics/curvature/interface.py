"""The public `hessian_diagonal`, which accepts users' models and batch formats."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from fedunlearn.core.config.task_settings import BALANCED, CLASSIFICATION, parse_task_spec
from fedunlearn.core.errors import InputError
from fedunlearn.numerics.curvature import diagonal
from fedunlearn.numerics.models import adapter, packing
from fedunlearn.numerics.models.packing import MASK, TOKENS, Field
from fedunlearn.numerics.models.token_probe import infer_language_task, reject_encoder_decoder
from fedunlearn.numerics.models.weights import Weights
from fedunlearn.numerics.tasks.base import IGNORED, Task
from fedunlearn.numerics.tasks.custom_loss import CustomLoss
from fedunlearn.numerics.tasks.registry import build_task

TaskChoice = str | Mapping[str, Any] | Callable[[Tensor, Tensor], Tensor]
Inputs = Tensor | dict[str, Tensor]


def hessian_diagonal(
    model: nn.Module,
    batches: Iterable[Any],
    estimator: str = "importance",
    *,
    effort: float | None = None,
    min_samples: int = 1,
    seed: int = 0,
    memory: int = 2**30,
    task: TaskChoice = CLASSIFICATION,
) -> Weights:
    """Return each trainable parameter's Hessian diagonal of the summed loss, in eval mode.

    Args:
        batches: pairs `(x, y)`, where `x` may be a dict or tuple of tensors, or dicts of keywords
            with `labels`. They are read once.
        estimator: `importance`, `probe`, `exact` or `hutchinson`.
        effort: backward passes for each sample, on average. `exact` ignores it.
        min_samples: the minimum number of samples that `importance` uses.
        memory: the approximate limit on activation memory, in bytes.
        task: a task's name, its settings as a dict, or a function that gives each row's loss.

    Each result has its parameter's shape and device. The model's mode, gradients and hooks are
    unchanged.
    """
    resolved_task = _resolve_task(task)
    pairs: Iterator[Any] = map(_split_batch, batches)
    first_batch = next(pairs, None)
    fields = _infer_fields(first_batch[0]) if first_batch else []
    with ExitStack() as hooks:
        if not adapter.get_adapter(model):
            hooks.callback(adapter.attach_adapter(model, fields, resolved_task.is_classifier))
        pairs = chain([first_batch] if first_batch else [], pairs)
        if (
            first_batch
            and resolved_task.has_token_targets
            and TOKENS in {field.name for field in fields}
        ):
            reject_encoder_decoder(model)
            resolved_task = infer_language_task(
                model, next(_pack_batches(fields, [first_batch]))[0]
            )
            pairs = (_move_padding_right(fields, x, y) for x, y in pairs)
        packed_batches = _pack_batches(fields, pairs)
        return diagonal.compute_hessian_diagonal(
            model,
            packed_batches,
            estimator,
            effort=effort,
            min_samples=min_samples,
            seed=seed,
            memory=memory,
            task=resolved_task,
        )


def _resolve_task(choice: TaskChoice) -> Task:
    values = {"name": choice} if isinstance(choice, str) else choice
    function = values if callable(values) else values.get("_target_")
    if callable(function):
        return CustomLoss(function)
    assert not callable(values)
    spec = parse_task_spec({"name": "custom" if function else CLASSIFICATION, **values})
    if spec.class_weights == BALANCED or isinstance(spec.class_weights, dict):
        raise InputError(
            f"hessian_diagonal needs class_weights as a list, not {spec.class_weights!r}.",
            code="invalid-class-weights",
        )
    return build_task(spec)


def _split_batch(batch: Any) -> tuple[Inputs, Tensor]:
    """Return a batch's inputs and labels. Positional inputs are named by their indices."""
    if not isinstance(batch, Mapping):
        x, y, *_ = batch
        return {str(index): part for index, part in enumerate(x)} if isinstance(
            x, Sequence
        ) else x, y
    inputs = dict(batch)
    if (labels := inputs.pop("labels", None)) is not None:
        return inputs, labels
    if TOKENS not in inputs:
        raise InputError(
            f"A dict batch needs the key labels or input_ids, but has {list(inputs)}.",
            code="batch-labels-missing",
        )
    tokens = inputs[TOKENS]
    return inputs, tokens.masked_fill(inputs.get(MASK, torch.ones_like(tokens)) == 0, IGNORED)


def _infer_fields(x: Inputs) -> list[Field]:
    """Return the fields of `x`. Those aligned with the tokens are variable-length sequences."""
    if isinstance(x, Tensor):
        return []
    fields = []
    for name, values in x.items():
        is_sequence = TOKENS in x and values.shape[:2] == x[TOKENS].shape
        kind: Any = "boolean" if values.dtype == torch.bool else "integer"
        kind = "float" if values.is_floating_point() else kind
        shape = values.shape[2:] if is_sequence else values.shape[1:]
        fields.append(Field(name, tuple(shape), kind, is_sequence))
    return fields


def _move_padding_right(
    fields: list[Field], inputs: dict[str, Tensor], labels: Tensor
) -> tuple[dict[str, Tensor], Tensor]:
    """Rotate each row so that its first real token has position 0, and ignore its padding."""
    if MASK not in inputs:
        return inputs, labels
    is_real = inputs[MASK] != 0
    row_count, token_count = is_real.shape
    rows = torch.arange(row_count)[:, None]
    order = (torch.arange(token_count) + is_real.int().argmax(1, keepdim=True).cpu()) % token_count
    moved = {field.name: inputs[field.name][rows, order] for field in fields if field.sequence}
    return inputs | moved, labels.masked_fill(~is_real, IGNORED)[rows, order]


def _pack_batches(fields: list[Field], pairs: Iterable[Any]) -> Iterator[tuple[Tensor, Tensor]]:
    for x, y in pairs:
        yield packing.pack_inputs(fields, [x[field.name] for field in fields]) if fields else x, y
