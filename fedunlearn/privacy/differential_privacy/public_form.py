"""The form of a client's data under differential privacy.

Whatever one well-formed row could change is taken from the model's spec or, before there is one,
from the server's `PublicForm`. Rows that contradict it are an error.
"""

from dataclasses import replace

from fedunlearn.core.config.schema import InputField, TargetForm
from fedunlearn.core.errors import QueryDeclinedError
from fedunlearn.data.client_dataset import EMPTY
from fedunlearn.data.private_rows import get_column_kind
from fedunlearn.data.sequences import PER_TOKEN_KEYS, SINGLE_INPUT_NAME, PackedInputs, RaggedArray
from fedunlearn.federation.client.site import Site
from fedunlearn.messages import ClientMetadata, ColumnSums, PrivacyBudget
from fedunlearn.numerics.tasks.registry import get_task_class


def describe_public_form(
    site: Site, exact: ClientMetadata, budget: PrivacyBudget
) -> ClientMetadata:
    """Return metadata with only the inputs' shape and fields, the columns and the targets."""
    shape, fields = _describe_inputs(site, exact, budget)
    return ClientMetadata(
        shape=shape,
        fields=fields,
        columns=_describe_columns(site, budget),
        extra_columns=exact.extra_columns,
        targets=exact.targets and _describe_targets(site, exact.targets, budget),
    )


def _describe_inputs(
    site: Site, exact: ClientMetadata, budget: PrivacyBudget
) -> tuple[list[int], list[InputField]]:
    spec, form, x = site.query_context.model, budget.form, site.dataset.x
    if spec:
        return spec.shape if exact.fields else exact.shape, exact.fields
    if exact.resizable:
        if getattr(x, "has_mixed_sizes", False) and not form.image_shape:
            raise QueryDeclinedError(
                "Its images differ in size or color, and with privacy.epsilon it does not send the"
                " most frequent shape. Choose one, as in data.image_shape=[3,64,64].",
                code="dp-image-size",
            )
        return form.image_shape or exact.shape, []
    if site.dataset.columns is not None:
        return exact.shape, []
    packed, fields = (
        x if isinstance(x, PackedInputs) else PackedInputs.from_inputs({SINGLE_INPUT_NAME: x}),
        [],
    )
    for field in packed.fields:
        values, names = packed.inputs[field.name], form.sequence_inputs
        is_allowed = (
            names is None or field.name in names or (bool(names) and field.name in PER_TOKEN_KEYS)
        )
        if is_allowed and len(values.shape) in (2, 3):
            field = replace(field, shape=values.shape[2:], sequence=True)
        elif isinstance(values, RaggedArray):
            raise QueryDeclinedError(
                f"Its input {field.name} varies in length, but the model does not take it in"
                " several lengths. With privacy.epsilon, pad it to one length.",
                code="dp-variable-length",
            )
        fields.append(InputField(**vars(field)))
    if form.sequence_inputs != [] and any(field.sequence for field in fields):
        return [form.sequence_length], fields
    return exact.shape, exact.fields


def _describe_columns(site: Site, budget: PrivacyBudget) -> dict[str, ColumnSums] | None:
    if (names := site.dataset.columns) is None:
        return None
    kinds = budget.form.column_kinds
    if spec := site.query_context.model:
        kinds = {column.name: get_column_kind(column) for column in spec.columns or ()}
    return {name: ColumnSums(kind=kinds.get(name, EMPTY)) for name in names}


def _describe_targets(site: Site, exact: TargetForm, budget: PrivacyBudget) -> TargetForm:
    spec, task_class = site.query_context.model, get_task_class(site.query_context.task.name)
    if task_class.has_mask_targets:
        # The default model has outputs for the stated classes. If none were stated, leaving out
        # the rows with others could leave out all of them.
        if (
            spec
            and spec.name == "unet"
            and not budget.labels
            and exact.classes > max(2, spec.outputs)
        ):
            raise QueryDeclinedError(
                "Its masks have classes that the model lacks. With privacy.epsilon, list them, as"
                " in privacy.labels=[0,1,2], or name data.test.",
                code="mask-class-out-of-range",
            )
        return replace(exact, classes=count_stated_classes(budget), mask_encoding=None)
    if not task_class.has_free_form_targets:
        return exact
    is_sequence = spec.targets.sequence if spec and spec.targets else budget.form.sequence_targets
    if exact.sequence and not is_sequence:
        raise QueryDeclinedError(
            "Its targets vary in length, and the model's outputs do not. With privacy.epsilon, pad"
            " them to one length, or name data.test with such targets.",
            code="dp-variable-length",
        )
    if exact.sequence or not (is_sequence and exact.shape):
        return exact
    step_shape = [] if exact.shape[1:] == [1] and not exact.integers else exact.shape[1:]
    return replace(exact, shape=step_shape, sequence=True)


def count_stated_classes(budget: PrivacyBudget) -> int:
    """Return one more than the highest class number in `budget.labels`, or 0 without any."""
    return max((int(label) + 1 for label in budget.labels if label.isdecimal()), default=0)
