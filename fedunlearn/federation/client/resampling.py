"""Secret weights and multiplicities for a set of rows whose exact sum must not be sent.

Each function takes `id_keys`, one for each row of the set, and returns one value for each row.
The rows of one id get the same value. The result depends on `key` and on the ids alone: neither on
the rows' order nor on their content.
"""

import numpy as np


def _draw_ranks(id_keys: np.ndarray, key: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a random rank for each distinct id, and each row's index among those ids."""
    unique_ids, id_indices = np.unique(id_keys, return_inverse=True)
    return np.random.default_rng(key).permutation(len(unique_ids)), id_indices


def _compute_signs(ranks: np.ndarray) -> np.ndarray:
    """Return -1 for the lower half of `ranks`, +1 for the upper half, and 0 for an odd median."""
    return np.sign(2 * ranks + 1 - len(ranks))


def draw_weights(id_keys: np.ndarray, key: int, spread: float) -> np.ndarray:
    """Return the weight 1 - `spread` for half of the ids, and 1 + `spread` for the others."""
    if not spread:
        return np.ones(len(id_keys))
    ranks, id_indices = _draw_ranks(id_keys, key)
    return 1 + spread * _compute_signs(ranks)[id_indices]


def draw_multiplicities(id_keys: np.ndarray, key: int, spread: float, draw_key: int) -> np.ndarray:
    """Return multiplicities 0, 1 and 2, whose mean over `draw_key` is about `draw_weights`.

    Ids of the lower weight are dropped, and equally many of the higher weight are repeated. A mean
    over many draws thus converges to the weighted sum, and not to the exact one.
    """
    ranks, id_indices = _draw_ranks(id_keys, key)
    signs, generator = _compute_signs(ranks), np.random.default_rng(draw_key)
    multiplicities = np.ones(len(ranks), np.int64)
    for sign in (-1, 1):
        candidates = np.flatnonzero(signs == sign)
        changed_count = int(np.ceil(spread * len(candidates)))
        multiplicities[generator.choice(candidates, changed_count, replace=False)] += sign
    return multiplicities[id_indices]


def select_ids(id_keys: np.ndarray, key: int, id_count: int) -> np.ndarray:
    """Return a mask of the rows of `id_count` random ids."""
    ranks, id_indices = _draw_ranks(id_keys, key)
    return ranks[id_indices] < id_count


def draw_repetitions(id_keys: np.ndarray, key: int, min_id_count: int) -> np.ndarray:
    """Return multiplicities that drop no row: 3 for `min_id_count` ids, but for half at most."""
    repeated_count = min(min_id_count, len(np.unique(id_keys)) // 2)
    return 1 + 2 * select_ids(id_keys, key, repeated_count)
