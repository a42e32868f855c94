"""The queries that precede any training: clients' names, metadata, statistics and budgets."""

from dataclasses import field
from fractions import Fraction
from typing import ClassVar

from fedunlearn.core.config.fields import Count, Finite, Natural, NonNegative, define_record
from fedunlearn.core.config.schema import InputField, PublicKey, TargetForm
from fedunlearn.messages.base import Query, RecordKey, Reply
from fedunlearn.numerics.models.weights import Weights


@define_record
class NameQuery(Query):
    """Ask a node for its client name."""

    kind: ClassVar[str] = "query.hello"


@define_record
class NameReply(Reply):
    """A node's client name."""

    ledger_name = "Name"
    name: str


@define_record
class MetadataQuery(Query):
    """Ask for `ClientMetadata`. Only in this query are the ids to forget as the user typed them."""

    kind: ClassVar[str] = "query.survey"
    fraction: float = 0.0
    fraction_classes: list[int] = field(
        default_factory=list
    )  # the classes that `fraction` is drawn from
    deleted: bool = False  # without a full record, accept ids that match nothing
    needs_labels: bool = True  # so a forget row with a new label counts as missing
    repeat: bool = False  # accept ids that were forgotten before
    count_as_trained: bool = False  # record that the model is trained on the retained rows
    lookup: bool = False  # only give `ids`: one for each that was typed, or "" if it is unknown
    unavailable_keys: list[RecordKey] = field(default_factory=list)  # their rows must not be here


@define_record
class ColumnSums:
    """One column's sums over the retained rows. With too few rows, only `kind` is set."""

    kind: str
    count: Natural = 0
    mean: Finite = 0.0
    squares: NonNegative = 0.0  # about that mean
    has_missing_values: bool = False
    categories: dict[int, Natural] = field(default_factory=dict)  # rows, by a hash of the name


@define_record
class ColumnTotals:
    """One column's or target's sums, in a form that adds up over clients."""

    count: Natural
    total: Fraction
    squares: Fraction  # about zero
    clients_with_missing_values: Natural


@define_record
class ClientMetadata(Reply):
    """The form and counts of a client's data. Counts are of training rows, unless noted."""

    ledger_name = "ClientSummary"
    same_rows_as: str | None = None  # an unavailable client's record key; nothing else is set
    shape: list[int] = field(default_factory=list)
    integer_inputs: bool = False
    resizable: bool = False  # its images can take any shape
    fields: list[InputField] = field(default_factory=list)
    targets: TargetForm | None = None
    fixed_inputs: bool = True  # it has neither random augmentation nor a custom training step
    has_custom_step: bool = False
    labels: list[str] | None = None  # of the retained rows, if they are text
    columns: dict[str, ColumnSums] | None = None
    extra_columns: list[str] = field(default_factory=list)  # features that the run's model lacks
    has_ids: bool = True
    classes: Natural = 0
    min_samples: Natural = 0
    retained: Natural = 0
    forget: Natural = 0
    forget_in_classes: Natural = 0  # that the request names
    forget_rows_missing: bool = False  # some were deleted or edited after training
    unrecorded: bool = False  # it cannot tell whether any were
    reused_id_count: Natural = 0  # rows that were added or changed after their id was forgotten
    missing_trained_count: Natural = 0  # trained on, then deleted or edited, and not forgotten
    held_out: Natural = 0  # held-out rows that no request names
    can_score: bool = False  # `held_out` reaches `privacy.min_scored`
    matched_classes: list[int] = field(default_factory=list)  # of those in the request
    too_few_retained_ids: bool = False  # it has enough retained rows, but of too few ids
    too_few_ids: bool = False  # the same, of its retained and forget rows together
    # Weighted by `RowProtection.get_row_weights`, and rounded.
    retained_by_class: list[Natural] = field(default_factory=list)
    forget_by_class: list[Natural] = field(default_factory=list)
    target_sums: list[ColumnTotals] = field(default_factory=list)  # of a regression
    ids: list[str] = field(default_factory=list)
    unknown_id_hints: dict[str, str | None] = field(
        default_factory=dict
    )  # a few, with the nearest id
    unknown_count: Natural = 0
    rows_per_id: Natural = 0  # under differential privacy: the maximum over the request's ids
    rows_per_subject: Natural = 0  # the same, over its subject ids
    requested: Natural = 0  # rows that the request removes, also held-out and deleted ones
    removed_subject_rows: Natural = 0  # trained on, and then unlearned by an earlier request
    # For each of the request's `all_subject_ids`: 1 if it has the id, or a correction under it.
    subject_matches: list[Natural] = field(default_factory=list)
    unmatched_corrections: list[str] = field(default_factory=list)  # of its `corrected_ids`
    # Under secure aggregation in a run with subject ids, each count is a share of a masked total.
    has_masked_counts: bool = False
    may_have_forget_rows: bool = False  # even if its share of them is 0
    # Under secure aggregation, which leaves the sums above to `StatisticsQuery`.
    public_key: PublicKey | None = None
    reveal: list[str] = field(default_factory=list)  # what its operator lets it send unmasked

    @property
    def can_train(self) -> bool:
        """Return whether the client has enough retained rows and ids to train on."""
        return self.retained >= self.min_samples and not self.too_few_retained_ids

    @property
    def is_eligible(self) -> bool:
        """Return whether it has enough retained and forget rows to send per-parameter values."""
        has_enough_rows = self.has_masked_counts or self.forget + self.retained >= self.min_samples
        return has_enough_rows and not self.too_few_ids

    @property
    def is_target(self) -> bool:
        """Return whether it is queried for forget rows, which it has enough other rows to pad."""
        return self.is_eligible and bool(self.forget or self.may_have_forget_rows)


@define_record
class FrozenWeightsQuery(Query):
    """Ask whether a client has the weights with the context's `frozen_hash`, or send `tensors`."""

    kind: ClassVar[str] = "query.frozen"
    tensors: Weights | None = None


@define_record
class FrozenWeightsReply(Reply):
    """Whether the client now has the frozen weights."""

    ledger_name = "HasFrozen"
    has_weights: bool


@define_record
class BudgetQuery(Query):
    """Ask for a client's privacy budget, and for the cost of further `rounds`."""

    kind: ClassVar[str] = "query.spending"
    rounds: Natural


@define_record
class BudgetStatus(Reply):
    """A client's spent and remaining privacy budget in one run."""

    epsilon: NonNegative
    epsilon_after: NonNegative  # after the query's `rounds`
    spent_rounds: Natural
    remaining_rounds: Natural
    remaining_rounds_under_cap: Natural  # under its operator's cap alone


@define_record
class StatisticsQuery(Query):
    """Ask for the sums of `ClientMetadata` under secure aggregation."""

    ledger_name = "Pool"
    kind: ClassVar[str] = "query.pool"
    columns: list[str]
    cell_count: Count  # of the lookup table of categories
    # For masked counts: the labels to look up, and the field of `MetadataQuery`.
    labels: list[str] = field(default_factory=list)
    needs_labels: bool = True


@define_record
class DatasetStatistics(Reply):
    """The sums of `ClientMetadata`. `categories` is a lookup table of their counts."""

    ledger_name = "Pooled"
    retained_by_class: list[Natural]
    forget_by_class: list[Natural]
    columns: list[ColumnTotals]
    categories: list[int]
    target_sums: list[ColumnTotals] = field(default_factory=list)
    # Only in a run with subject ids: see `privacy.secure_aggregation.masked_counts`.
    row_counts: list[Natural] = field(default_factory=list)
    subject_flags: list[Natural] = field(default_factory=list)
    label_flags: list[Natural] = field(default_factory=list)
