"""Each row's counts of pairs for Harrell's C-index, in O(n log² n)."""

import numpy as np


def count_pairs(
    scores: np.ndarray, times: np.ndarray, events: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's number of comparable pairs, and of the discordant ones among them.

    A pair is comparable if one row has its event while the other is still at risk: the other has a
    later time, or is censored at the same time. It is discordant if the row with that event has the
    lower score, and counts half if the scores are equal. Each pair is counted at both of its rows.
    """
    has_event = events == 1
    keys = 2 * np.unique(times, return_inverse=True)[1] + ~has_event
    ranks = np.unique(scores, return_inverse=True)[1]
    as_later = _count_predecessors(keys, ranks, has_event)
    as_earlier = _count_predecessors(
        keys.max() - keys, ranks.max() - ranks, np.ones_like(has_event)
    )
    pair_counts, discordant_counts = as_later + has_event * as_earlier
    return pair_counts, discordant_counts


def _count_predecessors(keys: np.ndarray, ranks: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Count, for each row, the rows of `mask` with a lower key, and those with a lower rank too.

    The result is (2, rows), and an equal rank counts half. A pair is found at the highest bit in
    which its keys differ.
    """
    counts, stride = np.zeros((2, len(keys))), ranks.max() + 1
    for bit in range(int(keys.max()).bit_length()):
        prefixes = keys >> bit
        has_bit = prefixes % 2 == 1
        candidates = np.sort((prefixes * stride + ranks)[mask & ~has_bit])
        block_start = (prefixes[has_bit] - 1) * stride
        first, lower, lower_or_equal, last = (
            candidates.searchsorted(block_start + offset)
            for offset in (0, ranks[has_bit], ranks[has_bit] + 1, stride)
        )
        counts[:, has_bit] += last - first, (lower + lower_or_equal) / 2 - first
    return counts
