"""The building blocks of settings: validated dataclasses and constrained values."""

from collections.abc import Callable, Mapping
from dataclasses import field
from functools import cache
from typing import Annotated, Any, dataclass_transform

import pydantic
from pydantic import AfterValidator, ConfigDict, Field, TypeAdapter, ValidationError

from fedunlearn.core.errors import InputError, build_unknown_name_error

Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Finite = Annotated[float, Field(allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
PositiveFraction = Annotated[float, Field(gt=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]

get_type_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


@dataclass_transform(kw_only_default=True, field_specifiers=(field,))
def define_record[T](cls: type[T]) -> type[T]:
    """Turn `cls` into a keyword-only dataclass that validates its fields and rejects others."""
    config = ConfigDict(
        extra="forbid",
        arbitrary_types_allowed=True,
        coerce_numbers_to_str=True,
        defer_build=True,
        validate_by_name=True,
        serialize_by_alias=True,
    )
    return pydantic.dataclasses.dataclass(cls, kw_only=True, config=config)  # type: ignore[return-value]


def store_as(key: str) -> Any:
    """Return the annotation that reads and writes a record's field under `key`.

    A renamed field keeps its key in files with `name: Annotated[int, store_as("key")]`.
    """
    return Field(alias=key)


def dump_record(record: object, **options: Any) -> dict[str, Any]:
    """Return `record` as nested dicts with the stored keys, which `dataclasses.asdict` ignores.

    `options` are those of pydantic's `dump_python`, such as `mode="json"`.
    """
    return get_type_adapter(type(record)).dump_python(record, **options)


def restrict_to(*choices: str) -> AfterValidator:
    """Return a validator that accepts only `choices`."""

    def validate_choice(value: str) -> str:
        if value not in choices:
            raise build_unknown_name_error("value", value, choices)
        return value

    return AfterValidator(validate_choice)


def build_record[T](cls: type[T], values: Mapping[str, Any], key_prefix: str = "") -> T:
    """Build a record from `values`, or raise one InputError that lists every invalid key."""
    try:
        return cls(**values)
    except ValidationError as error:
        problems = [_format_problem(problem, key_prefix) for problem in error.errors()]
        raise InputError("\n".join(problems), code="invalid-setting") from None


def _format_problem(problem: Any, key_prefix: str) -> str:
    key = ".".join(str(part) for part in (key_prefix, *problem["loc"]) if part != "")
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}".removeprefix(": ")
    if problem["type"] == "unexpected_keyword_argument":
        return f"Unknown setting '{key}'."
    if problem["type"] == "missing":
        return f"{key} is missing."
    return f"{key}={problem['input']}: {problem['msg'].replace('Input should', 'must')}."
