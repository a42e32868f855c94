"""Look up a task's class by its name."""

import pkgutil

from fedunlearn.core.config.task_settings import TASK_DEFINITIONS, TaskSpec
from fedunlearn.numerics.tasks.base import Task


def get_task_class(name: str) -> type[Task]:
    """Return the class of the task `name`. Unlike `build_task`, this imports no user code."""
    return pkgutil.resolve_name(f"{__package__}.{TASK_DEFINITIONS[name].class_path}")


def build_task(spec: TaskSpec, search_path: str | None = None) -> Task:
    """Return the task that `spec` describes. A custom loss is imported from `search_path`."""
    return get_task_class(spec.name).from_spec(spec, search_path)
