"""Check that a dataset has the inputs and targets that the run's model expects."""

from fedunlearn.core.config.model_settings import BUILT_IN_MODELS
from fedunlearn.core.config.schema import ModelSpec, TargetForm
from fedunlearn.core.errors import InputError
from fedunlearn.data.client_dataset import ClientDataset
from fedunlearn.data.targets import get_target_form, require_known_tokens
from fedunlearn.federation.server import table_statistics
from fedunlearn.messages import ColumnSums


def validate_server_dataset(dataset: ClientDataset, spec: ModelSpec, source: str) -> None:
    """Raise an `InputError` unless `dataset`, which the server holds, fits `spec`."""
    if (dataset.columns is None) != (spec.columns is None) or (spec.labels and not dataset.labels):
        raise InputError(
            f"{source} must be of the same kind as the clients' data.", code="data-type-mismatch"
        )
    try:
        dataset = dataset.align_to_spec(spec)
        validate_target_form("It", get_target_form(dataset, spec.task.name), spec)
        require_known_tokens(dataset, spec)
    except InputError as error:
        raise InputError(f"{source} does not fit. {error}", code="data-model-mismatch") from None
    validate_input_form(
        source,
        list(dataset.x.shape[1:]),
        dataset.x.dtype.kind != "f",
        int(dataset.y.max()) + 1,
        spec,
    )
    kinds = {name: ColumnSums(kind=kind) for name, kind in (dataset.columns or {}).items()}
    table_statistics.check_kinds({source: kinds}, spec.columns or [])


def validate_target_form(source: str, form: TargetForm | None, spec: ModelSpec) -> None:
    """Raise an `InputError` unless the targets' kind, shape and classes fit `spec`."""
    """Raise InputError if the targets of `owner` differ from `spec` in type, shape or classes."""
    if form is None or spec.targets is None:
        if form is not spec.targets:
            raise InputError(
                f"{source} and the others must all have classes, or all have numbers.",
                code="target-type-mismatch",
            )
        return
    actual, expected = (
        [size for size in each.shape[spec.targets.sequence - each.sequence :] if size != 1]
        for each in (form, spec.targets)
    )
    if actual != expected:
        raise InputError(
            f"{source} has targets of shape {tuple(actual)}, not {tuple(expected)}.",
            code="target-shape-mismatch",
        )
    if form.classes > max(2, spec.outputs):
        raise InputError(
            f"{source} has masks up to {form.classes - 1}, for {spec.outputs} classes.",
            code="mask-class-out-of-range",
        )


def validate_input_form(
    source: str, shape: list[int], has_integers: bool, class_count: int, spec: ModelSpec
) -> None:
    """Raise an `InputError` unless the inputs' shape and type, and the labels, fit `spec`."""
    """Raise InputError if the input shape, dtype or class count of `owner` does not fit `spec`."""
    if shape != spec.shape and not spec.fields:
        raise InputError(
            f"{source} has rows of shape {tuple(shape)}, not {tuple(spec.shape)}.",
            code="input-shape-mismatch",
        )
    if has_integers != spec.integer_inputs and spec.name not in BUILT_IN_MODELS and not spec.fields:
        dtypes = ["floats", "integers"]
        raise InputError(
            f"{source} has {dtypes[has_integers]} in x, not {dtypes[spec.integer_inputs]}.",
            code="input-dtype-mismatch",
        )
    if class_count > spec.classes:
        raise InputError(
            f"{source} has labels up to {class_count - 1}, for a model of {spec.classes} classes.",
            code="label-out-of-range",
        )
