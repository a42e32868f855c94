"""Independent seeds, so that no result depends on what ran before it."""

from collections.abc import Sequence
from hashlib import blake2b

import numpy as np


def derive_seed(seed: int, *labels: object) -> int:
    """Return an independent seed for each combination of `seed` and `labels`."""
    text = "\0".join(str(part) for part in (seed, *labels))
    return int.from_bytes(blake2b(text.encode(), digest_size=7).digest())


def derive_seeds(seed: int, label: str, names: Sequence[str]) -> np.ndarray:
    """Return `derive_seed(seed, label, name)` for each of `names`, several times faster."""
    prefix = f"{seed}\0{label}\0"
    digests = [blake2b((prefix + name).encode(), digest_size=7).digest() for name in names]
    return np.frombuffer(b"\0".join([b"", *digests]), ">u8")
