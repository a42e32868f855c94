"""ONNX functions that convert the text of a table's cells to numbers, as `data/cells.py` does.

A model knows a category only by a hash of its name, and the coordinator never learns the name. So
the graph itself normalizes and hashes the text. Standard ONNX cannot split a string into
characters, so that step is ONNX Runtime's `Tokenizer`.

onnxscript compiles the functions under `@script` to ONNX. They never run in Python.
"""

# mypy: ignore-errors

import re
import sys
import unicodedata

import numpy as np
from onnx import TensorProto, numpy_helper
from onnxscript import opset20 as op
from onnxscript import script
from onnxscript.values import Opset

from fedunlearn.data.cells import MISSING_CELLS

LOCAL, ML, ORT = Opset("fedunlearn", 1), Opset("ai.onnx.ml", 2), Opset("com.microsoft", 1)
BOOL, DOUBLE, FLOAT = TensorProto.BOOL, TensorProto.DOUBLE, TensorProto.FLOAT
INT64, UINT64 = TensorProto.INT64, TensorProto.UINT64

CHARACTER = r"\pL[\x{300}-\x{36f}]*|(?s:.)"  # a letter with its accents, or any other character
WHOLE_NUMBER = r'[\s\pZ"]*-?\d+[.,]0+[\s\pZ"]*'
MISSING_CELL = rf"(?i)\s*(nat|<na>|{'|'.join(map(re.escape, MISSING_CELLS))})\s*"
ISO_DATE = (
    r"\s*\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
    r"([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|\+00:00)?)?\s*"
)
MAX_CHARACTER_BYTES = 7  # the UTF-8 of a normalized character is packed into one int64
UNKNOWN_CHARACTER = 0xFF  # not a byte of UTF-8


def _build_tensor(values, dtype=np.int64):
    return numpy_helper.from_array(np.array(values, dtype))


def _build_character_table():
    """Return the UTF-8 of each character after `normalize_name`, as a little-endian integer."""
    table = {}
    for character in map(chr, range(1, sys.maxunicode + 1)):
        if unicodedata.category(character) in ("Cn", "Co", "Cs"):  # unassigned or private
            continue
        text = " " if character.isspace() else unicodedata.normalize("NFKC", character).casefold()
        if len(encoded := text.encode()) <= MAX_CHARACTER_BYTES:
            table[character] = int.from_bytes(encoded, "little")
            if "\u0300" <= (decomposed := unicodedata.normalize("NFD", character))[-1] <= "\u036f":
                table[decomposed] = table[character]
    return table


CHARACTERS, PACKED_BYTES = map(list, zip(*_build_character_table().items(), strict=True))
BYTE_WEIGHTS = _build_tensor(256 ** np.arange(MAX_CHARACTER_BYTES))
ZERO = _build_tensor([0])

# The constants of BLAKE2b (RFC 7693). The first word of the state includes the digest size, 3.
_IV = [
    *(0x6A09E667F3BCC908, 0xBB67AE8584CAA73B, 0x3C6EF372FE94F82B, 0xA54FF53A5F1D36F1),
    *(0x510E527FADE682D1, 0x9B05688C2B3E6C1F, 0x1F83D9ABFB41BD6B, 0x5BE0CD19137E2179),
]
_SIGMA = (
    *("0123456789abcdef", "ea489fd61c02b753", "b8c052fdae367194", "7931dcbe265a40f8"),
    *("905724afe1bc683d", "2c6a0b834d75fe19", "c51fed4a0763928b", "db7ec13950f4862a"),
    *("6fe9b308c2d714a5", "a2847615fb9e3cd0"),
)
IV = _build_tensor([_IV], np.uint64)
INITIAL_STATE = _build_tensor([[_IV[0] ^ 0x01010003, *_IV[1:]]], np.uint64)
# For each of the 24 half-rounds: the indices of the first message words of its four mixes, and of
# the second ones.
SCHEDULE = _build_tensor(
    np.array([[int(digit, 16) for digit in _SIGMA[index % 10]] for index in range(12)])
    .reshape(24, 4, 2)
    .transpose(0, 2, 1)
)
# The permutations of the 4x4 working state from columns to diagonals, and back.
PERMUTATIONS = _build_tensor(
    [[4 * row + (i + sign * row) % 4 for row in range(4) for i in range(4)] for sign in (1, -1)]
)
BYTE_SHIFTS = _build_tensor(8 * np.arange(8), np.uint64)
COUNTER_WORD, FINAL_FLAG_WORD = _build_tensor(np.eye(8)[4]), _build_tensor(-np.eye(8)[6])


@script(LOCAL, default_opset=op)
def compact_rows(values, keep):
    """Move the `values` in the mask `keep` to the start of each row, and pad with zeros."""
    flags = op.Cast(keep, to=INT64)
    zeros = op.ConstantOfShape(op.Shape(values) + [0, 1], value=ZERO)  # noqa: RUF005
    return op.ScatterElements(zeros, op.CumSum(flags, 1) * flags, values, axis=1)[:, 1:]


@script(LOCAL, default_opset=op)
def normalize_text(text):
    """Return the UTF-8 of `normalize_name(normalize_label(text))`, as zero-padded rows."""
    characters = ORT.Tokenizer(
        op.StringConcat(text, op.Constant(value_string=" ")),
        mark=0,
        mincharnum=1,
        pad_value=" ",
        tokenexp=CHARACTER,
    )
    packed = ML.LabelEncoder(
        characters,
        keys_strings=CHARACTERS,
        values_int64s=PACKED_BYTES,
        default_int64=UNKNOWN_CHARACTER,
    )
    utf8 = op.Flatten(op.Mod(op.Unsqueeze(packed, [2]) / op.Constant(value=BYTE_WEIGHTS), 256))
    # Drop the decimals of a whole number, and the spaces and quotes at both ends.
    is_whole_number = op.Unsqueeze(op.RegexFullMatch(text, pattern=WHOLE_NUMBER), [1])
    is_decimal = op.CumSum(op.Cast((utf8 == 46) | (utf8 == 44), to=INT64), 1) > 0
    is_byte = (utf8 > 0) & op.Not(is_whole_number & is_decimal)
    content = op.Cast(is_byte & op.Not((utf8 == 32) | (utf8 == 34)), to=INT64)
    is_inner = (op.CumSum(content, 1) > 0) & (op.CumSum(content, 1, reverse=1) > 0)
    trimmed = compact_rows(utf8, is_byte & is_inner)
    previous = op.Pad(trimmed, [0, 1, 0, -1])
    return compact_rows(trimmed, op.Not((trimmed == 32) & (previous == 32)))


@script(LOCAL, default_opset=op)
def rotate_right(words, bit_count):
    """Rotate uint64 `words` to the right."""
    return op.BitwiseOr(
        op.BitShift(words, op.Cast(bit_count, to=UINT64), direction="RIGHT"),
        op.BitShift(words, op.Cast(64 - bit_count, to=UINT64), direction="LEFT"),
    )


@script(LOCAL, default_opset=op)
def compress_block(state, words, byte_count, is_final):
    """Apply BLAKE2b's compression function F to each row's `state` and 16 message `words`."""
    flags = byte_count * op.Constant(value=COUNTER_WORD)
    flags = flags + op.Cast(is_final, to=INT64) * op.Constant(value=FINAL_FLAG_WORD)
    v = op.Concat(state, op.BitwiseXor(op.Constant(value=IV), op.Cast(flags, to=UINT64)), axis=1)
    for step in range(24):
        indices = op.Gather(op.Constant(value=SCHEDULE), step)
        a, b, c, d = op.Split(v, axis=1, num_outputs=4)
        a = a + b + op.Gather(words, indices[0], axis=1)
        d = rotate_right(op.BitwiseXor(d, a), 32)
        c = c + d
        b = rotate_right(op.BitwiseXor(b, c), 24)
        a = a + b + op.Gather(words, indices[1], axis=1)
        d = rotate_right(op.BitwiseXor(d, a), 16)
        c = c + d
        b = rotate_right(op.BitwiseXor(b, c), 63)
        permutation = op.Gather(op.Constant(value=PERMUTATIONS), op.Mod(step, 2))
        v = op.Gather(op.Concat(a, b, c, d, axis=1), permutation, axis=1)
    low, high = op.Split(v, axis=1, num_outputs=2)
    return op.BitwiseXor(state, op.BitwiseXor(low, high))


@script(LOCAL, default_opset=op)
def compute_digests(utf8):
    """Return the 3-byte BLAKE2b digest of each zero-padded row, as a big-endian integer."""
    lengths = op.ReduceSum(op.Cast(utf8 > 0, to=INT64), [1])
    block_count = op.ReduceMax(lengths, keepdims=0) / 128 + 1
    width = op.Reshape(128 * block_count, [1])
    padded = op.Pad(utf8, op.Concat([0, 0, 0], width - op.Shape(utf8, start=1), axis=0))
    shifted = op.BitShift(
        op.Cast(op.Reshape(padded, [0, -1, 16, 8]), to=UINT64),
        op.Constant(value=BYTE_SHIFTS),
        direction="LEFT",
    )
    b0, b1, b2, b3, b4, b5, b6, b7 = op.Split(shifted, axis=3, num_outputs=8)
    blocks = op.Squeeze(b0 + b1 + b2 + b3 + b4 + b5 + b6 + b7, [3])
    state = op.Expand(op.Constant(value=INITIAL_STATE), op.Shape(lengths))
    for index in range(block_count):
        end = 128 * (index + 1)
        words = op.Gather(blocks, index, axis=1)
        compressed = compress_block(state, words, op.Min(lengths, end), lengths <= end)
        is_active = op.Cast((lengths > end - 128) | (index == 0), to=UINT64)
        state = op.BitwiseXor(state, op.BitwiseXor(state, compressed) * is_active)
    word = op.Cast(op.Gather(state, 0, axis=1), to=INT64)
    return (
        op.BitwiseAnd(word, 0xFF) * 65536
        + op.BitwiseAnd(word, 0xFF00)
        + op.BitwiseAnd(word, 0xFF0000) / 65536
    )


@script(LOCAL, default_opset=op)
def compute_category_codes(text):
    """Return `compute_category_code` of each string in `text`. Each distinct one is hashed once."""
    distinct, _first_indices, indices = op.Unique(op.Reshape(text, [-1]), sorted=0)
    codes = op.Cast(compute_digests(normalize_text(distinct)), to=FLOAT)
    return op.Reshape(op.Gather(codes, indices), op.Shape(text))


@script(LOCAL, default_opset=op)
def require_iso_8601_dates_in_utc(is_valid):
    """Return zeros, or else fail with an index error that names this function."""
    return op.Gather(op.Constant(value=ZERO), op.Cast(op.Not(is_valid), to=INT64))


@script(LOCAL, default_opset=op)
def compute_days(text):
    """Return the ISO 8601 dates in `text` as days since 1970, and NaN for a missing one."""
    is_date = op.RegexFullMatch(text, pattern=ISO_DATE)
    is_missing = op.RegexFullMatch(text, pattern=MISSING_CELL)
    numbers = ORT.Tokenizer(
        op.StringConcat(text, op.Constant(value_string=" 0 0 0 0 0 0")),
        mark=0,
        mincharnum=1,
        pad_value="0",
        tokenexp=r"\d+",
    )
    parts = op.Cast(op.Gather(numbers, [0, 1, 2, 3, 4, 5], axis=2), to=INT64)
    year, month, day, hour, minute, second = op.Split(parts, axis=2, num_outputs=6)
    # Count from March, so that a leap day ends its year.
    years = year - op.Cast(month <= 2, to=INT64)
    days = 365 * years + years / 4 - years / 100 + years / 400
    days = days + (153 * op.Mod(month + 9, 12) + 2) / 5 + day - 719_469
    seconds = op.Squeeze(((days * 24 + hour) * 60 + minute) * 60 + second, [2])
    seconds = seconds + require_iso_8601_dates_in_utc(is_date | is_missing)
    values = op.Cast(op.Cast(seconds, to=DOUBLE) / op.Cast(86_400, to=DOUBLE), to=FLOAT)
    return op.Where(is_date, values, op.Constant(value_float=np.nan))
