"""Expand the `methods` and `settings` of `compare` into the variants that it runs."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain, count, product
from typing import Any

from fedunlearn.core.config.method_registry import CUSTOM_METHOD, build_method, get_method_classes
from fedunlearn.core.config.model_settings import NEWTON
from fedunlearn.core.config.schema import Config
from fedunlearn.core.errors import InputError, build_unknown_name_error

MAX_VARIANT_COUNT = 1000
FUNCTIONS = "_functions_"  # under `settings`: the methods passed as Python functions, by name


def assign_function_names(
    methods: Sequence[Any], settings: Mapping[str, Any], reserved: Collection[str]
) -> tuple[list[Any], dict[str, Any]]:
    """Replace each function in `methods` by a unique name, and add it to `settings`."""
    if not isinstance(settings, Mapping):
        raise InputError(
            'Write settings like this: settings={"reset": {"rounds": [1, 3]}}',
            code="invalid-settings-grid",
        )
    names, functions = list(methods), dict[str, Any]()
    for index, method in enumerate(methods):
        if callable(method):
            stem = getattr(method, "__name__", type(method).__name__).strip("<>")
            used_names = (*get_method_classes(), *reserved, *functions)
            choices = chain([stem], (f"{stem}_{number}" for number in count(2)))
            names[index] = next(name for name in choices if name not in used_names)
            functions[names[index]] = method
    return names, {**settings, FUNCTIONS: functions}


def expand_method_variants(
    config: Config, explicit_keys: Collection[str], has_history: bool
) -> dict[str, Any]:
    """Return the method of each variant to compare, by the variant's name.

    A list under `settings.<method>.<key>` gives a variant for each value. Retraining is always
    run as the reference, so it is not a variant.
    """
    names, is_convex = config.methods, config.train.optimizer == NEWTON
    if not names and any(key.startswith("method.") for key in explicit_keys):
        names = [config.method.name]
    names = names or [
        name
        for name, method_class in get_method_classes().items()
        if name != CUSTOM_METHOD
        and ((has_history and not is_convex) or not method_class.needs_history)
        and (is_convex or not method_class.needs_convex_model)
        and (method_class.supports_dp or not config.privacy.epsilon)
        and config.task["name"] in method_class.tasks
    ]
    if config.method.name == CUSTOM_METHOD and CUSTOM_METHOD not in names:
        names = [*names, CUSTOM_METHOD]
    known = [*get_method_classes(), *config.settings.get(FUNCTIONS, {})]
    for name in (*names, *config.settings):
        if name not in (*known, FUNCTIONS) and "." not in name:
            raise build_unknown_name_error("method", name, known)
    variants: dict[str, Any] = {}
    for name in names:
        for changes in _expand_grids(name, config.settings.get(name, {})):
            label = " ".join([name, *(f"{key}={value}" for key, value in changes.items())])
            variants[label] = build_method(
                _get_base_settings(config, name) | changes, f"settings.{name}"
            )
            if len(variants) > MAX_VARIANT_COUNT:
                raise InputError(
                    f"settings expands to more than the limit of {MAX_VARIANT_COUNT} variants.",
                    code="too-many-variants",
                )
    return {
        label: settings for label, settings in variants.items() if not settings.repeats_training
    }


def _get_base_settings(config: Config, name: str) -> dict[str, Any]:
    if target := config.settings.get(FUNCTIONS, {}).get(name, name if "." in name else None):
        return {"name": CUSTOM_METHOD, "_target_": target}
    if name != config.method.name:
        return {"name": name}
    extra_values = {"_target_": config.method.target} if name == CUSTOM_METHOD else {}
    return config.method.to_values() | extra_values


def _expand_grids(name: str, grids: Any) -> Iterator[dict[str, Any]]:
    """Yield every combination of values in a grid, or in each of a list of grids."""
    for grid in grids if isinstance(grids, list) else [grids]:
        if not isinstance(grid, dict):
            raise InputError(
                f"Write settings like this: +settings.{name}.rounds=[1,3]",
                code="invalid-settings-grid",
            )
        for values in product(*(v if isinstance(v, list) else [v] for v in grid.values())):
            yield dict(zip(grid, values, strict=True))
