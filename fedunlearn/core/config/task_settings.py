"""The task registry, and the settings in the section `task`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from fedunlearn.core.config.fields import (
    BelowOne,
    Natural,
    Positive,
    build_record,
    define_record,
    restrict_to,
)
from fedunlearn.core.errors import InputError

CLASSIFICATION, LANGUAGE, CUSTOM = "classification", "language", "custom"
BALANCED = "balanced"
CLASS_SETTINGS = ("class_weights", "label_smoothing")
# The mean over k labels has a curvature of at most 1/(4k) in the logits, and a softmax has 1/2. So
# for two labels or more, four times the default rate of SGD is as stable as in classification.
MULTILABEL_SGD_LR = 0.2


@dataclass(frozen=True)
class TaskDefinition:
    """What the configuration must know about a task without importing PyTorch.

    Attributes:
        class_path: the `Task` subclass, as `module:Class` within `fedunlearn.numerics.tasks`.
        allows_class_settings: whether settings and requests may refer to classes.
        allows_built_in_data: whether it can train on the built-in data sets, which have classes.
        optimizer: its default for `train.optimizer`.
        sgd_lr: its default for `train.lr` with SGD.
        model: its default for `model`.
        ratio_name: the field of `Coefficient` for the exponential of a linear model's coefficient.
    """

    class_path: str
    allows_class_settings: bool = False
    allows_built_in_data: bool = False
    optimizer: str | None = None
    sgd_lr: float | None = None
    model: str | None = None
    ratio_name: str | None = None


TASK_DEFINITIONS = {
    CLASSIFICATION: TaskDefinition(
        "classification:Classification",
        allows_class_settings=True,
        allows_built_in_data=True,
        ratio_name="odds_ratio",
    ),
    "regression": TaskDefinition("regression:Regression"),
    "multilabel": TaskDefinition(
        "multilabel:Multilabel", sgd_lr=MULTILABEL_SGD_LR, ratio_name="odds_ratio"
    ),
    "survival": TaskDefinition("survival:Survival", ratio_name="hazard_ratio"),
    "segmentation": TaskDefinition("segmentation:Segmentation", optimizer="adamw", model="unet"),
    LANGUAGE: TaskDefinition("language:Language", optimizer="adamw"),
    CUSTOM: TaskDefinition("custom_loss:CustomLoss", allows_built_in_data=True),
}
TASKS = tuple(TASK_DEFINITIONS)


@define_record
class TaskSpec:
    """A task's settings, and the values that a run measures for it."""

    name: Annotated[str, restrict_to(*TASKS)] = CLASSIFICATION
    class_weights: Literal["balanced"] | list[Positive] | dict[str, Positive] | None = None
    label_smoothing: BelowOne = 0.0
    target: str | None = None  # the import path of a custom loss
    arguments: dict[str, Any] = field(default_factory=dict)  # the custom loss's keyword arguments
    scale: list[Positive] = field(default_factory=lambda: [1.0])  # of a regression's targets
    # Properties of a language model, which are measured when a run starts.
    predicts_next_token: bool = True
    virtual_token_count: Natural = 0


def parse_task_spec(values: Mapping[str, Any]) -> TaskSpec:
    """Validate the section `task` of the settings, and return it as a TaskSpec."""
    settings = dict(values)
    name, target = settings.pop("name"), settings.pop("_target_", None)
    if (name == CUSTOM) != bool(target):
        raise InputError(
            "task=custom and task._target_=package.module.function must be set together.",
            code="task-target-required",
        )
    if target:
        spec_values = {"name": name, "target": target, "arguments": settings}
        return build_record(TaskSpec, spec_values, "task")
    build_record(TaskSpec, {"name": name}, "task")  # an unknown name is reported first
    for key, value in settings.items():
        if key not in CLASS_SETTINGS:
            raise InputError(f"Unknown setting 'task.{key}'.", code="unknown-setting")
        if value and not TASK_DEFINITIONS[name].allows_class_settings:
            raise InputError(
                f"task.{key} is for task=classification, and this is task={name}. Use task=custom"
                " instead.",
                code="classification-only",
            )
    try:
        build_record(TaskSpec, {"class_weights": settings.get("class_weights")})
    except InputError:
        raise InputError(
            "task.class_weights must be balanced, a list with a positive weight for each class,"
            " or a dict of weights by label.",
            code="invalid-class-weights",
        ) from None
    return build_record(TaskSpec, {"name": name, **settings}, "task")


def build_unsupported_task_error(key: str, task: str) -> InputError:
    """Return the error for the setting `key`, which refers to classes that `task` lacks."""
    advice = " Name clients or samples instead." if key.startswith("request") else ""
    return InputError(
        f"{key} is for task=classification, and this is task={task}.{advice}",
        code="classification-only",
    )
