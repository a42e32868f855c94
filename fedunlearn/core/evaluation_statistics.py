"""The sufficient statistics of the checks. Clients send them, and the ledger stores them."""

from dataclasses import field
from typing import TYPE_CHECKING, Annotated

from fedunlearn.core.config.fields import Finite, Natural, NonNegative, define_record, store_as
from fedunlearn.core.discrimination import DiscriminationSums
from fedunlearn.core.intervals import NO_PAIRS, PairSums
from fedunlearn.core.metrics import ErrorSums

if TYPE_CHECKING:
    from torch import Tensor


@define_record
class ClassCounts:
    """Counts for each class. The last element pools the classes below the minimum sample count.

    "Newly" is relative to the baseline model. `predicted_counts` includes rows of any class.
    """

    sample_counts: Annotated[list[Natural], store_as("rows")] = field(default_factory=list)
    correct_counts: Annotated[list[Natural], store_as("right")] = field(default_factory=list)
    newly_correct_counts: Annotated[list[Natural], store_as("gained")] = field(default_factory=list)
    newly_incorrect_counts: Annotated[list[Natural], store_as("lost")] = field(default_factory=list)
    predicted_counts: Annotated[list[Natural], store_as("predicted")] = field(default_factory=list)
    # The fields of each class's `PairSums` of changed predictions. They are empty if no id repeats.
    pair_counts: list[Natural] = field(default_factory=list)
    pair_totals: list[int] = field(default_factory=list)
    pair_products: list[int] = field(default_factory=list)

    def append_pairs(self, pairs: PairSums) -> None:
        """Store the pair sums of the next class."""
        self.pair_counts.append(pairs.count)
        self.pair_totals.append(pairs.total)
        self.pair_products.append(pairs.products)

    def get_pairs(self, class_index: int) -> PairSums:
        """Return the pair sums of one class."""
        columns = self.pair_counts, self.pair_totals, self.pair_products
        return PairSums(*(column[class_index] for column in columns if column))


@define_record
class WatermarkSums:
    """`Σd` and `Σd²` of the watermark scores `d`. They are additive over clients and requests."""

    total: Finite = 0.0
    squares: NonNegative = 0.0

    @classmethod
    def from_losses(cls, watermarked_losses: Tensor, mirrored_losses: Tensor) -> WatermarkSums:
        """Sum the differences between each row's losses at `x − ξ` and at `x + ξ`.

        A signed square root limits the influence of the largest losses.
        """
        watermarked, mirrored = (
            losses.double().sign() * losses.double().abs().sqrt()
            for losses in (watermarked_losses, mirrored_losses)
        )
        scores = (mirrored - watermarked).nan_to_num(0, 0, 0)
        return cls(total=float(scores.sum()), squares=float(scores.square().sum()))

    @property
    def z_score(self) -> float:
        """`Σd / √Σd²`: about standard normal for a model that never trained on the rows."""
        return self.total / self.squares**0.5 if self.squares else 0.0


@define_record
class ClientCheckCounts:
    """Numbers of clients by the result of the check that each runs on its holdout rows.

    `failed_count` is at the query's first z-score. `passed_counts` has a count for each z-score.
    """

    client_count: Annotated[Natural, store_as("made")] = 0
    failed_count: Annotated[Natural, store_as("failed")] = 0
    passed_counts: Annotated[list[Natural], store_as("passed")] = field(default_factory=list)


@define_record
class EvaluationStatistics:
    """One model on one client. The sums of a group below the minimum sample count are 0."""

    # Retained holdout rows. `tolerated_count` is the decrease that the removed data may cause.
    holdout_count: Annotated[Natural, store_as("held_out")] = 0
    correct_count: Annotated[Natural, store_as("right")] = 0
    newly_correct_count: Annotated[Natural, store_as("gained")] = 0
    newly_incorrect_count: Annotated[Natural, store_as("lost")] = 0
    tolerated_count: Annotated[NonNegative, store_as("excused")] = 0.0
    # Forget rows, and the client's holdout rows reweighted to the same label counts.
    matched_count: Annotated[Natural, store_as("matched")] = 0
    forget_correct_count: Annotated[NonNegative, store_as("forget_right")] = 0.0
    expected_correct_count: Annotated[NonNegative, store_as("unseen_right")] = 0.0
    gap_variance: Annotated[NonNegative, store_as("variance")] = 0.0
    # Rows of the forgotten classes.
    class_sample_count: Annotated[Natural, store_as("class_rows")] = 0
    class_correct_count: Annotated[Natural, store_as("class_right")] = 0
    # The holdout rows of a withdrawing client.
    withdrawing_sample_count: Annotated[Natural, store_as("leaver_rows")] = 0
    withdrawing_correct_count: Annotated[Natural, store_as("leaver_right")] = 0
    withdrawing_newly_correct_count: Annotated[Natural, store_as("leaver_gained")] = 0
    withdrawing_newly_incorrect_count: Annotated[Natural, store_as("leaver_lost")] = 0
    withdrawing_tolerated_count: Annotated[NonNegative, store_as("leaver_excused")] = 0.0
    row_watermarks: Annotated[WatermarkSums, store_as("row_marks")] = field(
        default_factory=WatermarkSums
    )
    class_watermarks: Annotated[WatermarkSums, store_as("class_marks")] = field(
        default_factory=WatermarkSums
    )
    # Retained rows.
    holdout_by_class: Annotated[ClassCounts, store_as("held_out_by_class")] = field(
        default_factory=ClassCounts
    )
    training_by_class: ClassCounts = field(default_factory=ClassCounts)
    # Graded errors, for a task whose predictions are not simply correct or incorrect.
    errors: ErrorSums = field(default_factory=ErrorSums)
    training_errors: ErrorSums = field(default_factory=ErrorSums)
    withdrawing_errors: Annotated[ErrorSums, store_as("leaver_errors")] = field(
        default_factory=ErrorSums
    )
    forget_errors: ErrorSums = field(default_factory=ErrorSums)
    client_checks: Annotated[ClientCheckCounts, store_as("own_checks")] = field(
        default_factory=ClientCheckCounts
    )
    # Retained rows, on metrics that are sensitive to rare positives.
    log_losses: ErrorSums = field(default_factory=ErrorSums)
    discrimination: DiscriminationSums = field(default_factory=DiscriminationSums)
    training_discrimination: DiscriminationSums = field(default_factory=DiscriminationSums)
    # For clustering the counts by id: of correctness, and of its decrease from the baseline.
    correct_pairs: Annotated[PairSums, store_as("right_pairs")] = NO_PAIRS
    change_pairs: PairSums = NO_PAIRS
    withdrawing_correct_pairs: Annotated[PairSums, store_as("leaver_right_pairs")] = NO_PAIRS
    withdrawing_change_pairs: Annotated[PairSums, store_as("leaver_change_pairs")] = NO_PAIRS
    class_correct_pairs: Annotated[PairSums, store_as("class_right_pairs")] = NO_PAIRS
    training_change_pairs: PairSums = NO_PAIRS
