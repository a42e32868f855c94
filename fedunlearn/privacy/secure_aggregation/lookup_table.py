"""Counts by key as a vector that can be summed: an invertible Bloom lookup table.

Clients have different categories, and a list of them would reveal who has which. A sum of these
tables gives each key's total and no more (Goodrich and Mitzenmacher, 2011).
"""

from collections.abc import Mapping, Sequence
from hashlib import blake2b

HASH_COUNT = 4
CELL_SIZE = 3  # a count, a sum of keys, and a sum of their checksums


def encode_counts(counts: Mapping[int, int], cell_count: int) -> list[int]:
    """Return the table of `counts`, with `cell_count` cells for each hash function."""
    table = [0] * (CELL_SIZE * HASH_COUNT * cell_count)
    for key, count in counts.items():
        _add_count(table, key, count)
    return table


def decode_counts(summed_table: Sequence[int]) -> dict[int, int] | None:
    """Return the counts in `summed_table`, or None if it has too few cells for its keys."""
    table, counts = list(summed_table), dict[int, int]()
    pending_offsets = list(range(0, len(table), CELL_SIZE))
    while pending_offsets and len(counts) < len(table):
        offset = pending_offsets.pop()
        count, key_sum, checksum_sum = table[offset : offset + CELL_SIZE]
        if count > 0 and checksum_sum == count * _hash_key(key := key_sum // count)[-1]:
            counts[key] = count
            pending_offsets += _add_count(table, key, -count)
    return None if any(table) else counts


def _add_count(table: list[int], key: int, count: int) -> list[int]:
    """Add `count` of `key` to `table`, and return the offsets of the changed cells."""
    cell_count = len(table) // (CELL_SIZE * HASH_COUNT)
    *hashes, checksum = _hash_key(key)
    offsets = [
        CELL_SIZE * (index * cell_count + value % cell_count) for index, value in enumerate(hashes)
    ]
    for offset in offsets:
        table[offset] += count
        table[offset + 1] += count * key
        table[offset + 2] += count * checksum
    return offsets


def _hash_key(key: int) -> list[int]:
    """Return `HASH_COUNT` hashes of `key`, and then its checksum."""
    digest = blake2b(b"%d" % key, digest_size=8 * (HASH_COUNT + 1)).digest()
    return [int.from_bytes(digest[start : start + 8]) for start in range(0, len(digest), 8)]
