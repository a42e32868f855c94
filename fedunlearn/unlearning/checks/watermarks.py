"""The watermark check: whether a model tells each forget row's watermark from its negation."""

from collections.abc import Iterable, Sequence
from functools import reduce
from statistics import NormalDist

from fedunlearn.core.check_results import Check, Status
from fedunlearn.core.config.schema import ChecksConfig
from fedunlearn.core.evaluation_statistics import WatermarkSums
from fedunlearn.federation.server.aggregation import add_values
from fedunlearn.storage.ledger import LedgerEntry
from fedunlearn.unlearning.checks.evaluation import compute_z_score

# The sums of several requests, before and after each.
WatermarkPool = Sequence[tuple[WatermarkSums, WatermarkSums]]

MIN_DETECTABLE_Z_SCORE = 4.0  # of the original model, for a pass
# With many rows, a tiny residue is significant, so the limit grows with the original's z-score.
BASE_Z_LIMIT, TOLERATED_FRACTION = 2.0, 0.1
MAX_REMAINING_FRACTION = 0.75  # the upper bound on the remaining fraction, for a pass


def is_underpowered(entry: LedgerEntry) -> bool:
    """Return whether an approximate request's watermark signal was too weak to test separately."""
    watermarks, is_exact = entry.statistics_before.row_watermarks, entry.is_exact
    return (
        bool(watermarks.squares)
        and watermarks.z_score < MIN_DETECTABLE_Z_SCORE
        and not (is_exact or entry.accepted)
    )


def find_underpowered_requests(entries: Iterable[LedgerEntry]) -> list[LedgerEntry]:
    """Return the underpowered requests since the last retraining. A batch counts once."""
    underpowered: list[LedgerEntry] = []
    for entry in (entry for entry in entries if entry.number == entry.first_of_batch):
        if entry.is_exact:
            underpowered.clear()
        elif is_underpowered(entry):
            underpowered.append(entry)
    return underpowered


def check_watermarks(
    before: WatermarkSums,
    after: WatermarkSums,
    config: ChecksConfig,
    pool: WatermarkPool = (),
    num_comparisons: int = 1,
) -> Check:
    """Test the watermark signal `after` a request, pooled with `pool` if it was weak `before`.

    A model that never saw the rows fails with a probability of at most `1 − config.confidence`.
    The upper bound for a pass holds at that confidence for `num_comparisons` models at once.
    """
    title = "Watermark z-score of the forget rows"
    if pool and before.z_score < MIN_DETECTABLE_Z_SCORE:
        before, after = (
            reduce(add_values, sums) for sums in zip((before, after), *pool, strict=True)
        )
        title += f", pooled over {len(pool) + 1} requests"
    limit = max(compute_z_score(config), BASE_Z_LIMIT + TOLERATED_FRACTION * before.z_score)
    margin = NormalDist().inv_cdf(1 - (1 - config.confidence) / num_comparisons)
    remaining_fraction = (
        min(1.0, (abs(after.z_score) + margin) / before.z_score) if before.z_score > 0 else 1.0
    )
    status, note = Status.INCONCLUSIVE, f"Before the request it was {before.z_score:.1f}"
    if not after.squares:
        note = "There are no watermarked rows to measure this on."
    elif after.z_score > limit:
        status = Status.FAIL
        note += ". The model still holds these rows. method=auto removes them."
    elif after.z_score < -limit:
        status = Status.FAIL
        note += ". The rows were pushed past where a retrained model has them, and stand out."
    elif before.z_score < MIN_DETECTABLE_Z_SCORE:
        note += ", which is too weak to show whether the rows have gone."
    else:
        status = Status.PASS if remaining_fraction <= MAX_REMAINING_FRACTION else status
        note += f", of which at most {remaining_fraction:.0%} may remain."
    value = after.z_score if after.squares else None
    return Check(
        name="marks",
        code="marks.rows",
        title=title,
        status=status,
        value=value,
        lower_limit=-limit,
        upper_limit=limit,
        note=note,
    )
