"""Every setting and its default, except those of the methods, and the stored model spec."""

import re
from dataclasses import field
from datetime import UTC, datetime
from os import PathLike, fspath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from fedunlearn.core.config.command_settings import (
    TRACKERS,
    AuditConfig,
    EngineConfig,
    RequestConfig,
)
from fedunlearn.core.config.fields import (
    BelowOne,
    Count,
    Finite,
    Natural,
    NonNegative,
    Positive,
    PositiveFraction,
    define_record,
    restrict_to,
    store_as,
)
from fedunlearn.core.config.method_registry import DEFAULT_METHOD, build_method
from fedunlearn.core.config.model_settings import (
    AUTO_MODEL,
    BUILT_IN_MODELS,
    CONVEX_MODELS,
    NEWTON,
    parse_convex_settings,
)
from fedunlearn.core.config.task_settings import (
    TASK_DEFINITIONS,
    TASKS,
    TaskSpec,
    build_unsupported_task_error,
    parse_task_spec,
)
from fedunlearn.core.errors import InputError

IMAGE_SETS = ("digits", "mnist", "fashion_mnist", "cifar10", "cifar100", "svhn", "tiny_imagenet")
PLANE_SETS = ("moons", "blobs")
DATA_SETS = (*IMAGE_SETS, *PLANE_SETS, "files")
PARTITIONS = ("iid", "dirichlet", "one_class", "preferred_class")
MODELS = (AUTO_MODEL, *BUILT_IN_MODELS, "custom")
SUPPLIED_MODEL = "given"  # the name of a model that is passed as a Python object
OPTIMIZERS = ("sgd", "adam", "adamw", "muon", NEWTON)
STRATEGIES = ("fedavg", "fedprox", "fedavgm", "fedadam", "fedyogi")
REVEALS = ("snapshot", "history", "alone")  # what secure aggregation cannot mask
MAX_CLIENT_COUNT = 100_000
MAX_CLASS_COUNT = 100_000
MAX_COLUMN_COUNT = 50_000
MAX_ROUND_COUNT = 1_000_000


def _validate_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise InputError(
            f"'{name}' is not a text encoding, such as cp1252 or utf-16.", code="unknown-encoding"
        ) from None
    return name


def _validate_date_format(date_format: str) -> str:
    try:
        datetime.strptime(datetime.now(UTC).strftime(date_format), date_format)
    except ValueError, re.error:
        raise InputError(
            "must be a format of strptime, such as %d/%m/%Y.", code="invalid-date-format"
        ) from None
    return date_format


def _validate_image_range(bounds: list[float]) -> list[float]:
    if len(bounds) != 2 or bounds[0] >= bounds[1]:
        raise InputError(
            "must be [black,white], with the lower value first.", code="invalid-image-range"
        )
    return bounds


Names = str | Annotated[list[str], Field(min_length=1)]
Encoding = Annotated[str, AfterValidator(_validate_encoding)]
Delta = Annotated[float, Field(gt=0, lt=1)]
Mask255 = Annotated[str, restrict_to("foreground", "ignored")]
Reveal = Annotated[str, restrict_to(*REVEALS)]
PublicKey = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
Activation = Literal["sigmoid", "softmax"]


@define_record
class BackdoorConfig:
    """A simulated client that adds a trigger patch to some of its images and relabels them."""

    client: str | None = None
    share: PositiveFraction = 0.5
    label: Natural = 9
    size: Count = 3


@define_record
class DataConfig:
    name: Annotated[str, restrict_to(*DATA_SETS)] = "digits"
    root: str = "data"
    download: bool = False
    limit: Count | None = None
    path: str | None = None
    test: str | None = None
    function: str | None = None
    test_function: str | None = None
    # Columns of a table, or keys of a data set's items.
    label: Names = "label"
    id: str | None = None
    client: str = "client"
    input: Names | None = None
    categories: list[str] = field(default_factory=list)
    ignore: list[str] = field(default_factory=list)
    encoding: Encoding = "utf-8"
    date_format: Annotated[str, AfterValidator(_validate_date_format)] | None = None
    image_shape: Annotated[list[Count], Field(min_length=3, max_length=3)] | None = None
    image_range: Annotated[list[Finite], AfterValidator(_validate_image_range)] | None = None
    mask_255: Mask255 | None = None  # None: inferred from the masks when a run starts
    holdout: BelowOne = 0.1
    backdoor: BackdoorConfig = field(default_factory=BackdoorConfig)

    @property
    def labels(self) -> list[str]:
        """The names of the label's columns or keys: several for several targets."""
        return [self.label] if isinstance(self.label, str) else self.label


@define_record
class PartitionConfig:
    name: Annotated[str, restrict_to(*PARTITIONS)] = "iid"
    clients: Annotated[int, Field(ge=1, le=MAX_CLIENT_COUNT)] = 10
    concentration: Positive = 1.0
    preference: PositiveFraction = 0.5


@define_record
class Column:
    """The encoding of a table's column as model inputs. Its statistics are in the weights file."""

    name: str
    is_numeric: Annotated[bool, store_as("number")] = False  # one input, scaled
    has_missing_values: Annotated[bool, store_as("gaps")] = False  # one more input
    category_count: Annotated[Natural, store_as("slots")] = 0  # one-hot inputs
    is_date: Annotated[bool, store_as("date")] = False  # in days


@define_record
class InputField:
    """One of several inputs, or one whose length varies."""

    name: str  # a keyword, or the number of a positional argument
    shape: list[Natural]  # of a row, or for a sequence, of one step
    kind: Annotated[str, restrict_to("float", "integer", "boolean")]
    sequence: bool = False


@define_record
class TargetForm:
    """The shape and type of targets that are not classes."""

    shape: list[Natural]
    integers: bool = False
    sequence: bool = False
    classes: Natural = 0  # in a segmentation's masks
    mask_encoding: str | None = None  # of one client's masks, from `detect_mask_encoding`


@define_record
class ModelSpec:
    """Everything needed to rebuild a run's model."""

    name: str
    target: str | None
    arguments: dict[str, Any]
    search_path: str | None
    shape: list[int]
    integer_inputs: bool
    classes: int
    seed: int
    labels: list[str | None] | None = None  # of the classes; None for one that left with its client
    columns: list[Column] | None = None
    code_features: list[Natural] = field(default_factory=list)  # embedded, so never watermarked
    # Normalization layers with frozen parameters, whose statistics derive from clients' data.
    unfrozen_norm_layers: Annotated[list[str] | None, store_as("thawed_norms")] = None
    task: TaskSpec = field(default_factory=TaskSpec)
    fields: list[InputField] = field(default_factory=list)  # `shape` is then a usual length
    targets: TargetForm | None = None
    outputs: Natural = 0  # for each row, pixel or token, where the targets are not classes
    scaled_targets: bool = False
    right_padding: bool = False  # left padding of tokens is moved to the right
    vocabulary_size: Natural = 0  # of the input tokens, if the model declares it
    mask_255: Mask255 | None = None
    # Of a Flower app's model: its final activation, and the exchanged parameters if not all are.
    output_activation: Activation | None = None
    trainable_parameters: list[str] | None = None


@define_record
class TrainConfig:
    rounds: Annotated[int, Field(ge=1, le=MAX_ROUND_COUNT)] = 50
    optimizer: Annotated[str, restrict_to(*OPTIMIZERS)] = "sgd"
    lr: Positive = 0.05
    momentum: BelowOne = 0.9
    weight_decay: NonNegative = 0.0
    batch_size: Count = 64
    epochs: Positive = 1.0
    strategy: Annotated[str, restrict_to(*STRATEGIES)] = "fedavg"
    proximal_mu: NonNegative = 0.01
    server_lr: Positive | None = None  # None: the strategy's default
    server_momentum: BelowOne | None = None
    schedule: Annotated[str, restrict_to("constant", "cosine", "exponential")] = "constant"
    decay: PositiveFraction = 0.98
    fraction: PositiveFraction = 1.0
    quorum: PositiveFraction = 0.5
    shift: Natural = 0
    flip: bool = False
    mixed_precision: bool = True
    marks: NonNegative = 0.15
    history: Natural = 0
    snapshot: bool = False


@define_record
class PrivacyConfig:
    """Minimum sample counts, secure aggregation and differential privacy."""

    min_samples: Count = 32  # behind a per-parameter statistic
    min_scored: Count = 10  # behind a count of correct predictions
    log_errors: bool = False
    id_hints: bool = True  # an id can identify a person, so a real node never offers one
    secure: bool | None = None  # None: if a client asks for it
    reveal: list[Reveal] = field(default_factory=list)
    epsilon: Annotated[float, Field(gt=0, le=1000)] | None = None  # for each client, in all
    delta: Delta = 1e-5
    clip: Positive = 1.0  # the maximum norm of a sample's gradient
    reserve: BelowOne = 0.6  # of the rounds that the budget allows, for requests
    labels: list[str] = field(default_factory=list)  # so that clients need not report them


@define_record
class ChecksConfig:
    """The thresholds of the checks, in percentage points of accuracy."""

    utility: NonNegative = 3.0
    worst_client: NonNegative = 10.0
    worst_class: NonNegative = 10.0
    gap: NonNegative = 2.0
    class_accuracy: NonNegative = 1.0
    probe: str | None = None  # a file of rows whose labels must no longer be predicted
    probe_rate: NonNegative = 2.0
    resolution: Positive = 5.0
    confidence: Annotated[float, Field(ge=0.5, lt=1)] = 0.99


def _list_paths(value: Any) -> list[Any]:
    """Return a path, several or none as a list of strings."""
    paths = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return [fspath(path) if isinstance(path, PathLike) else path for path in paths]


@define_record
class Config:
    dir: str | None = None
    seed: Natural = 0
    accept: bool = False
    keep: bool = False
    weights: str | None = None
    initial: str | None = None
    inherit_requests: Annotated[list[str], BeforeValidator(_list_paths)] = field(
        default_factory=list
    )
    input: str | None = None  # of predict
    output: str | None = None  # of predict and export
    signing_key: Annotated[str, BeforeValidator(str)] | None = None  # Python may pass a Path
    data: DataConfig = field(default_factory=DataConfig)
    partition: PartitionConfig = field(default_factory=PartitionConfig)
    model: dict[str, Any] = field(default_factory=lambda: {"name": MODELS[0]})
    task: dict[str, Any] = field(default_factory=lambda: {"name": TASKS[0]})
    train: TrainConfig = field(default_factory=TrainConfig)
    request: RequestConfig = field(default_factory=RequestConfig)
    method: Any = field(default_factory=lambda: build_method({"name": DEFAULT_METHOD}))
    methods: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    engine: EngineConfig = field(default_factory=EngineConfig)
    privacy: PrivacyConfig = field(default_factory=PrivacyConfig)
    checks: ChecksConfig = field(default_factory=ChecksConfig)
    audit: AuditConfig = field(default_factory=AuditConfig)
    track: list[Annotated[str, restrict_to(*TRACKERS)]] = field(default_factory=list)

    def validate_consistency(self) -> None:
        """Raise InputError if settings that are each valid contradict each other."""
        if (self.model["name"] == "custom") != bool(self.model.get("_target_")):
            raise InputError(
                "model=custom and model._target_=package.module.function go together.",
                code="model-target-required",
            )
        if self.model["name"] in CONVEX_MODELS:
            parse_convex_settings(self.model)
        data, task = self.data, parse_task_spec(self.task).name
        if data.name != "files" and not TASK_DEFINITIONS[task].allows_built_in_data:
            raise InputError(
                f"The built-in data sets have classes, so task={task} needs your own: data=files.",
                code="task-needs-files",
            )
        if not TASK_DEFINITIONS[task].allows_class_settings:
            self._reject_class_settings(task)
        if data.name != "files" and (data.path or data.test or data.function or data.test_function):
            raise InputError(
                "data.path, data.test and data.function need data=files.", code="path-needs-files"
            )
        if (data.path and data.function) or (data.test and data.test_function):
            raise InputError(
                "Name the data by a path or by a function, not by both.",
                code="conflicting-data-sources",
            )
        if data.image_shape and data.image_shape[0] not in (1, 3):
            raise InputError(
                "data.image_shape is [channels,height,width], with 1 or 3 channels.",
                code="invalid-image-shape",
            )
        if data.name == "files" and (data.limit or data.backdoor.client):
            raise InputError(
                "data.limit and data.backdoor apply to the built-in data sets only.",
                code="built-in-data-only",
            )

    def _reject_class_settings(self, task: str) -> None:
        request = self.request
        class_settings = {
            "request.classes": request.classes or request.among or request.subclass is not None,
            "checks.probe": self.checks.probe,
            "audit.studies": self.audit.studies,
        }
        for key, value in class_settings.items():
            if value:
                raise build_unsupported_task_error(key, task)
