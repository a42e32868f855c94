"""Fixed-point vectors with modular addition, and the AES-CTR streams that mask them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from timeit import repeat
from typing import Any, Self

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes

from fedunlearn.numerics.models.weights import Weights

Number = int | float | Fraction

WORD = np.dtype("<u8")
# Scalars are few, and a column's sum of squares can have any size, so they get far more bits.
SCALAR_BYTES, FRACTION_BITS = 64, 200
SCALAR_OFFSET = 1 << 490  # makes a scalar positive, and leaves room to add a million of them
CHUNK_WORDS = 2**14  # a chunk stays in the CPU cache while every peer's mask is added
_ZEROS = memoryview(bytes(8 * CHUNK_WORDS))
# Both give the same stream: GCM counts from 2, and its tag is never computed.
COUNTER_MODES = modes.GCM(bytes(12)), modes.CTR((2).to_bytes(16))


def create_keystream(key: bytes) -> CipherContext:
    """Return AES in counter mode. A key serves one stream only, so the nonce can be fixed."""
    return Cipher(algorithms.AES(key), _find_fastest_mode()).encryptor()


@cache
def _find_fastest_mode() -> Any:
    """Time both modes. With AVX-512, OpenSSL's GCM is twice as fast as CTR; without, half."""

    def measure_seconds(mode: Any) -> float:
        stream = Cipher(algorithms.AES(bytes(32)), mode).encryptor()
        buffer = bytearray(len(_ZEROS) + 16)
        return min(repeat(lambda: stream.update_into(_ZEROS, buffer), number=1))

    return min(COUNTER_MODES, key=measure_seconds)


@dataclass
class Vector:
    """A reply's values as elements of a ring.

    Attributes:
        words: The entries of its tensors.
        word_size: The number of bytes of each word that count: 7 or 8.
        scalar_bits: All its scalars, concatenated in one integer.
        scalar_count: The number of those scalars.
    """

    words: np.ndarray
    word_size: int
    scalar_bits: int
    scalar_count: int

    @classmethod
    def from_values(cls, words: np.ndarray, word_size: int, scalars: Sequence[Number]) -> Self:
        """Return a vector. A huge or non-finite scalar raises OverflowError or ValueError."""
        data = b"".join(_encode_scalar(value).to_bytes(SCALAR_BYTES, "little") for value in scalars)
        return cls(words, word_size, int.from_bytes(data, "little"), len(scalars))

    @classmethod
    def from_tensors(
        cls, data: Weights, word_count: int, word_size: int, scalar_count: int
    ) -> Self:
        """Invert `to_tensors`. Raise ValueError if `data` does not have these sizes."""
        folded_count = _count_folded_words(word_count, word_size)
        sent_count = word_count - folded_count
        sent_words, scalar_bytes = data["words"].numpy(), data["numbers"].numpy()
        if (sent_words.shape, scalar_bytes.shape) != (
            (sent_count, 8),
            (scalar_count * SCALAR_BYTES,),
        ):
            raise ValueError("The length does not fit the layout.")
        words = np.zeros((word_count, 8), np.uint8)
        words[:sent_count] = sent_words
        words[sent_count:, :7] = sent_words[: 7 * folded_count, 7].reshape(folded_count, 7)
        scalar_bits = int.from_bytes(scalar_bytes.tobytes(), "little")
        return cls(words.view(WORD).ravel(), word_size, scalar_bits, scalar_count)

    def to_tensors(self) -> Weights:
        """Return the vector as byte tensors, overwriting `words`.

        Of 7-byte words, the last eighth is folded into the spare bytes of the others.
        """
        words = self.words.view(np.uint8).reshape(-1, 8)
        folded_count = _count_folded_words(len(words), self.word_size)
        sent_count = len(words) - folded_count
        words[: 7 * folded_count, 7] = words[sent_count:, :7].ravel()
        scalar_bytes = np.frombuffer(bytearray(self._get_scalar_bytes()), np.uint8)
        return {
            "words": torch.from_numpy(words[:sent_count]),
            "numbers": torch.from_numpy(scalar_bytes),
        }

    def add(self, other: Vector) -> None:
        """Add `other` in place."""
        self.words += other.words
        self.scalar_bits += other.scalar_bits

    def add_masks(self, masks: Iterable[tuple[bytes, int]]) -> None:
        """Add the keystream of each mask, which is a key and a sign of 1 or -1."""
        streams = [(create_keystream(key), sign) for key, sign in masks]
        buffer = bytearray(8 * CHUNK_WORDS + 16)
        for start in range(0, len(self.words), CHUNK_WORDS):
            chunk = self.words[start : start + CHUNK_WORDS]
            mask = np.frombuffer(buffer, WORD, len(chunk))
            for stream, sign in streams:
                stream.update_into(_ZEROS[: chunk.nbytes], buffer)
                (np.add if sign > 0 else np.subtract)(chunk, mask, out=chunk)
        zeros = bytes(self.scalar_count * SCALAR_BYTES)
        for stream, sign in streams:
            self.scalar_bits += sign * int.from_bytes(stream.update(zeros), "little")

    def decode_words(self) -> np.ndarray:
        """Return the words as signed integers."""
        unused_bits = 64 - 8 * self.word_size
        return (self.words << np.uint64(unused_bits)).view("<i8") >> unused_bits

    def decode_scalars(self, term_count: int) -> list[Number]:
        """Return the scalars of a sum of `term_count` vectors."""
        data, scale = self._get_scalar_bytes(), 1 << FRACTION_BITS
        offset = term_count * SCALAR_OFFSET
        values = (
            int.from_bytes(data[start : start + SCALAR_BYTES], "little") - offset
            for start in range(0, len(data), SCALAR_BYTES)
        )
        return [Fraction(value, scale) if value % scale else value // scale for value in values]

    def _get_scalar_bytes(self) -> bytes:
        byte_count = self.scalar_count * SCALAR_BYTES
        return (self.scalar_bits & ((1 << 8 * byte_count) - 1)).to_bytes(byte_count, "little")


def _count_folded_words(word_count: int, word_size: int) -> int:
    return word_count // 8 if word_size == 7 else 0


def _encode_scalar(value: Number) -> int:
    scaled = round((value if isinstance(value, int) else Fraction(value)) * (1 << FRACTION_BITS))
    if abs(scaled) >= SCALAR_OFFSET:
        raise OverflowError
    return scaled + SCALAR_OFFSET
