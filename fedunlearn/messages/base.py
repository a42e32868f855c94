"""The context that is sent with every query, and the base classes of queries and replies."""

from dataclasses import field
from typing import Annotated, Any, ClassVar

from pydantic import Field

from fedunlearn.core.config.fields import Count, Natural, NonNegative, Positive, define_record
from fedunlearn.core.config.schema import (
    DataConfig,
    Delta,
    ModelSpec,
    PartitionConfig,
    PrivacyConfig,
    PublicKey,
)
from fedunlearn.core.config.task_settings import TaskSpec
from fedunlearn.core.countersignatures import CountersignatureRequest
from fedunlearn.core.requests import Selection

Fingerprint = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


RecordKey = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]  # a client uses it as a file name


@define_record
class RecordInfo:
    """The run's state, for the client's training record. Time is counted in requests."""

    key: RecordKey  # of this client's record of this run
    request_count: Natural  # committed so far
    current_time: Natural  # `request_count`, plus 1 while a request is being processed
    retrained_at: Natural  # the model contains no training from before this time
    has_contributed: bool  # the run has trained on this client's rows
    timestamp_ns: Natural = 0  # the coordinator's clock, which dates the order of the rows


@define_record
class Masking:
    """The parameters that all clients of one masked sum share."""

    nonce: str  # unique to this sum
    public_keys: list[PublicKey]
    sample_count: Natural  # of the federation, which sets the fixed-point step size
    list_length: Natural  # to which lists are padded
    shapes: dict[str, list[int]]  # of the zeros that a client with nothing to add sends
    extra_range_bits: dict[str, Natural]  # further bits of range, for tensors that need them
    hides_contributors: bool = False  # every client counts as a contributor to every field
    is_partial: bool = False  # a training round that lacks some of the training clients


@define_record
class PublicForm:
    """The form of the data that clients report in a new run under differential privacy."""

    column_kinds: dict[str, str] = field(default_factory=dict)
    image_shape: list[Count] | None = None
    # The names of the inputs that count as sequences. None: all that have one or two axes.
    sequence_inputs: list[str] | None = field(default_factory=list)
    sequence_length: Count = 1
    sequence_targets: bool = False


@define_record
class PrivacyBudget:
    """A run's differential privacy settings, from which each client derives its noise."""

    run_key: RecordKey
    epsilon: Positive
    delta: Delta
    max_grad_norm: Positive
    rounds: Count  # that `epsilon` must last for
    epochs: Positive
    batch_size: Count
    labels: list[str]
    form: PublicForm = field(default_factory=PublicForm)


@define_record
class FixedInputs:
    """Declares that inputs are constant during a command, so their features can be cached."""

    command_id: str
    watermark_strength: NonNegative


@define_record
class QueryContext:
    """The run's state and settings, which are sent with every query."""

    seed: int
    client: str | None = None  # the name by which the server knows the receiver
    record: RecordInfo | None = None  # once the run exists
    model: ModelSpec | None = None
    forgotten: Selection = field(default_factory=Selection)  # by committed requests
    forget: Selection = field(default_factory=Selection)  # by the current request
    pending: Selection = field(default_factory=Selection)  # by queued requests, with ids as typed
    inherited_record_keys: list[RecordKey] = field(default_factory=list)  # of `inherit_requests`
    excluded_labels: list[str] = field(default_factory=list)  # inherited, before they have indices
    masking: Masking | None = None  # if the reply goes into a masked sum
    budget: PrivacyBudget | None = None
    task: TaskSpec = field(default_factory=TaskSpec)  # with the current class weights and scales
    frozen_hash: Fingerprint | None = None  # of the weights that queries leave out
    fixed_inputs: FixedInputs | None = None
    countersignature_request: CountersignatureRequest | None = None  # during a request
    # Of these, a real client uses only `data.holdout`, and settings that increase its privacy.
    data: DataConfig = field(default_factory=DataConfig)
    partition: PartitionConfig = field(default_factory=PartitionConfig)
    privacy: PrivacyConfig = field(default_factory=PrivacyConfig)
    device: str = "auto"
    state_directory: str = ""
    app_config: dict[str, Any] = field(default_factory=dict)  # a Flower app's, for its client mods

    @property
    def has_subject_ids(self) -> bool:
        """Return whether a committed, current or pending request names a subject."""
        return any(part.all_subject_ids for part in (self.forgotten, self.forget, self.pending))


# The keys under which ledgers store the fields of replies that have since been renamed.
LEDGER_FIELD_NAMES = {"statistics": "tallies", "clients_with_missing_values": "gaps"}


class MessageType:
    """The base class of queries and replies."""

    ledger_name: ClassVar[str] = ""  # set it when a class is renamed, so that ledgers stay the same

    @classmethod
    def get_ledger_name(cls) -> str:
        """Return the name under which a ledger's disclosure records this type."""
        return cls.ledger_name or cls.__name__

    @staticmethod
    def get_ledger_field_name(path: str) -> str:
        """Return the name under which a ledger's disclosure records the dotted field `path`."""
        return ".".join(LEDGER_FIELD_NAMES.get(name, name) for name in path.split("."))


@define_record
class Reply(MessageType):
    """A client's reply. A sum multiplies its tensors by `weight`, which the client chooses."""

    weight: NonNegative = 1.0
    samples_passed: Natural = 0


class Query(MessageType):
    """A message from the server that a client answers with one reply."""

    kind: ClassVar[str]  # Flower's message type
    title: ClassVar[str] = "Asking the clients"
    accepts_features: ClassVar[bool] = False  # its handler can use a frozen backbone's features
    for_target_clients: ClassVar[bool] = (
        False  # its receivers have forget rows, and may be just one
    )
