"""The adapter for a user's method that is a plain function, `target(job, **arguments)`."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from dataclasses import field
from typing import TYPE_CHECKING, Any, Self

from fedunlearn.core.config.fields import build_record
from fedunlearn.core.config.method_registry import CUSTOM_METHOD, register_method
from fedunlearn.core.config.user_functions import get_import_path, load_user_function
from fedunlearn.core.errors import InputError
from fedunlearn.unlearning.methods.interface import Method, MethodResult

if TYPE_CHECKING:
    from fedunlearn.unlearning.methods.context import UnlearningContext


@register_method
class Custom(Method):
    name: str = CUSTOM_METHOD
    target: str | Callable[..., Any]
    arguments: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def runs_user_code(cls) -> bool:
        """Return True, since `target` is the user's function."""
        return True

    @classmethod
    def from_values(cls, values: Mapping[str, Any], section: str = "method") -> Self:
        """Build the method from `_target_`. All other values are the function's arguments."""
        if not (target := values.get("_target_")):
            raise InputError(
                "method=custom needs method._target_=package.module.function.",
                code="method-target-required",
            )
        arguments = {key: values[key] for key in values if key not in ("name", "_target_")}
        return build_record(cls, {"target": target, "arguments": arguments}, section)

    def to_values(self) -> dict[str, Any]:
        """Return the settings, with the function's import path as `_target_`."""
        import_path = self.target if isinstance(self.target, str) else get_import_path(self.target)
        return {"name": self.name, "_target_": import_path, **self.arguments}

    def validate(self) -> None:
        """Raise an `InputError` unless the function loads and accepts `arguments`."""
        signature = inspect.signature(self._load_function(), annotation_format=Format.FORWARDREF)
        try:
            signature.bind(None, **self.arguments)
        except TypeError as error:
            raise InputError(
                f"The method {self.target} must take (job, **settings): {error}.",
                code="invalid-method-signature",
            ) from None

    def unlearn(self, job: UnlearningContext) -> MethodResult:
        """Call the function with `job` and `arguments`."""
        return self._load_function()(job, **self.arguments)

    def _load_function(self) -> Callable[..., Any]:
        return load_user_function(self.target) if isinstance(self.target, str) else self.target
