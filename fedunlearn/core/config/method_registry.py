"""The registry of unlearning methods, and what shared code may know about a method."""

from collections.abc import Mapping
from dataclasses import asdict, field, fields
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any, ClassVar, Self, dataclass_transform

from fedunlearn.core.config.fields import build_record, define_record
from fedunlearn.core.config.task_settings import TASKS
from fedunlearn.core.config.user_functions import get_import_path
from fedunlearn.core.errors import InputError, build_unknown_name_error

# The built-in methods load like any plugin: by name, on first use, and they register themselves.
BUILT_IN_PACKAGE = "fedunlearn.unlearning.methods"
PLUGIN_GROUP = "fedunlearn.methods"  # the entry point group
DEFAULT_METHOD = "auto"
CUSTOM_METHOD = "custom"  # the method that `method._target_` implies

_method_classes: dict[str, Any] = {}


@define_record
class MethodSettings:
    """A method's settings as fields, and its properties as class variables."""

    name: str
    tasks: ClassVar[tuple[str, ...]] = TASKS  # the tasks that it supports
    needs_curvature: ClassVar[bool] = False
    needs_history: ClassVar[bool] = False  # it reads the client models that `train.history` stores
    needs_labels: ClassVar[bool] = True  # of the forget rows
    uses_training_mode: ClassVar[bool] = True
    can_retrain: ClassVar[bool] = False  # so it works without access to the forget rows
    always_exact: ClassVar[bool] = (
        False  # so it may repeat a request, even with unavailable clients
    )
    repeats_training: ClassVar[bool] = False  # so it equals the reference model of `compare`
    removes_class_samples: ClassVar[bool] = False  # and not only the prediction of the class
    solves_convex_models: ClassVar[bool] = False  # so a new run on tables need not be a network
    needs_convex_model: ClassVar[bool] = False
    supports_dp: ClassVar[bool] = False  # it needs nothing from clients but rounds of DP-SGD
    adapts_to_privacy_budget: ClassVar[bool] = False  # with `accept=true`, it runs fewer rounds

    @classmethod
    def is_built_in(cls) -> bool:
        """Return whether the method is part of this package."""
        return cls.__module__.startswith(f"{BUILT_IN_PACKAGE}.")

    @classmethod
    def runs_user_code(cls) -> bool:
        """Return whether the method runs code from outside this package."""
        return not cls.is_built_in()

    @classmethod
    def from_values(cls, values: Mapping[str, Any], section: str = "method") -> Self:
        """Validate `values` and build the method. Errors name their keys under `section`."""
        known_keys = [setting.name for setting in fields(cls)]  # type: ignore[arg-type]
        if unknown_keys := values.keys() - known_keys:
            raise build_unknown_name_error(f"setting of {cls.name}", min(unknown_keys), known_keys)
        return build_record(cls, values, section)

    def to_values(self) -> dict[str, Any]:
        """Return the settings as plain values, from which `from_values` rebuilds the method."""
        return asdict(self)  # type: ignore[call-overload]


@dataclass_transform(kw_only_default=True, field_specifiers=(field,))
def register_method[T: MethodSettings](method_class: type[T]) -> type[T]:
    """Turn a subclass of `Method` into a validated dataclass, and register it under its `name`."""
    if not (isinstance(method_class, type) and issubclass(method_class, MethodSettings)):
        raise InputError(
            f"register_method takes a subclass of Method, not {method_class!r}.",
            code="invalid-method-class",
        )
    path, name = get_import_path(method_class), vars(method_class).get("name")
    if not (isinstance(name, str) and name.isidentifier()):
        raise InputError(
            f'{path} must declare an identifier as its name: name: str = "my_method".',
            code="invalid-method-name",
        )
    if name in _method_classes and (other_path := get_import_path(_method_classes[name])) != path:
        raise InputError(
            f"{path} cannot register method={name}, which belongs to {other_path}.",
            code="duplicate-method-name",
        )
    _method_classes[name] = define_record(method_class)
    return _method_classes[name]


@cache
def _load_plugins() -> None:
    import_module(BUILT_IN_PACKAGE)
    for entry_point in entry_points(group=PLUGIN_GROUP):
        entry_point.load()


def get_method_classes() -> Mapping[str, type[MethodSettings]]:
    """Return a live view of the registered methods, by name, in order of registration."""
    _load_plugins()
    return _method_classes


def build_method(values: Mapping[str, Any], section: str = "method") -> Any:
    """Build the registered method that `values["name"]` names, with the other values."""
    method_classes = get_method_classes()
    if values["name"] not in method_classes:
        raise build_unknown_name_error("method", values["name"], method_classes)
    return method_classes[values["name"]].from_values(values, section)
