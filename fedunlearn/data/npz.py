"""Read a client's data from NumPy arrays, or from an `.npz` file of them."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from fedunlearn.core.config.schema import MAX_CLASS_COUNT
from fedunlearn.core.errors import InputError, format_list
from fedunlearn.core.names import encode_labels, find_label_collision
from fedunlearn.data.client_dataset import SourceDataset, compute_digest, compute_row_digests
from fedunlearn.data.inputs import convert_features, convert_targets
from fedunlearn.data.sample_ids import build_id_array, validate_float_ids

Arrays = dict[str, np.ndarray]


def read_npz(path: Path) -> SourceDataset:
    """Read the arrays `x` and `y` of an `.npz` file, and `id` and `holdout` if it has them."""
    return read_array_source(path, read_arrays(path, ["x", "y"], ["id", "holdout"]))


def read_array_source(source_name: object, arrays: Arrays) -> SourceDataset:
    """Validate the arrays `x`, `y`, `id` and `holdout`, and build a data set from them."""
    x, targets, labels = convert_features(source_name, arrays["x"]), arrays["y"], None
    if targets.shape[:1] != x.shape[:1] or targets.dtype.kind not in "biuf":
        targets = _require_column(source_name, "y", targets, len(x))
    y, holdout_mask, class_label_error = (
        np.zeros(len(x), np.int64),
        None,
        _find_class_label_error(targets),
    )
    if targets.dtype.kind in "SU":
        label_texts = _decode_column(source_name, "y", targets)
        y, labels = encode_labels(label_texts)
        class_label_error = find_label_collision(set(label_texts))
    elif targets.dtype.kind not in "biuf":
        raise InputError(
            f"{source_name}: y must contain text or numbers.", code="invalid-label-dtype"
        )
    elif not class_label_error:
        y = targets.reshape(len(x)).astype(np.int64)
    if "holdout" in arrays:
        holdout_mask = _require_column(source_name, "holdout", arrays["holdout"], len(x))
        if holdout_mask.dtype.kind not in "biuf" or not np.isin(holdout_mask, [0, 1]).all():
            raise InputError(
                f"{source_name}: holdout must be true or false in each row.", code="invalid-holdout"
            )
        holdout_mask = holdout_mask.astype(bool)
    has_ids = "id" in arrays
    if has_ids:
        ids = build_id_array(source_name, decode_ids(source_name, arrays["id"], len(x)))
    elif class_label_error:
        ids = np.array([compute_digest(row) for row in zip(x, targets, strict=True)])
    else:
        ids = compute_row_digests(x, y, labels)
    numeric_targets = None if labels else convert_targets(targets)
    return SourceDataset(
        x,
        y,
        ids,
        holdout_mask,
        has_ids=has_ids,
        labels=labels,
        targets=numeric_targets,
        class_label_error=class_label_error,
    )


def _find_class_label_error(y: np.ndarray) -> str:
    if y.shape[1:] not in ((), (1,)):
        return f"Classes need one value a row in y, which has the shape {y.shape[1:]} for each."
    if y.dtype.kind in "biuf" and not (
        _are_integers(y) and 0 <= y.min() <= y.max() < MAX_CLASS_COUNT
    ):
        return f"For classes, y must hold text, or whole numbers from 0 to {MAX_CLASS_COUNT - 1}."
    return ""


def read_arrays(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> Arrays:
    """Read the named arrays of a file, ignoring the case of their names. Nothing is unpickled."""
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
            keys = {key.lower(): key for key in file.files}
            arrays = {name: file[keys[name]] for name in (*required, *optional) if name in keys}
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}.", code="unreadable-file"
        ) from error
    except (BadZipFile, EOFError, zlib.error) as error:
        raise InputError(
            f"{path} is damaged, or is not an .npz file.", code="damaged-npz"
        ) from error
    except (MemoryError, OverflowError) as error:
        raise InputError(
            f"{path} is damaged, or its arrays do not fit in memory.", code="damaged-npz"
        ) from error
    except ValueError as error:
        raise InputError(
            f"{path} is damaged or contains Python objects, which are never unpickled."
            " Save text with .astype(str), and numbers with .astype('float32').",
            code="pickled-objects",
        ) from error
    if missing := [name for name in required if name not in arrays]:
        raise InputError(
            f"{path} has no array named {format_list(missing)}."
            f" It has: {format_list(keys.values())}.",
            code="missing-array",
        )
    return arrays


def decode_ids(source_name: object, ids: np.ndarray, row_count: int) -> list[str]:
    """Return the array `id` as text. It must have one value for each of `row_count` rows."""
    validate_float_ids(source_name, ids)
    return _decode_column(source_name, "id", _require_column(source_name, "id", ids, row_count))


def _require_column(
    source_name: object, name: str, values: np.ndarray, row_count: int
) -> np.ndarray:
    if values.shape not in ((row_count,), (row_count, 1)):
        raise InputError(
            f"{source_name}: {name} needs one value for each of the {row_count} rows of x,"
            f" but has the shape {values.shape}.",
            code="row-count-mismatch",
        )
    return values.reshape(row_count)


def _decode_column(source_name: object, name: str, values: np.ndarray) -> list[str]:
    """Return the array `name` as trimmed strings. Bytes must be UTF-8."""
    if values.dtype.kind == "f" and _are_integers(values):
        values = values.astype(np.int64)
    if values.dtype.kind not in "iuSU":
        raise InputError(
            f"{source_name}: {name} must contain text or integers.", code="invalid-array-dtype"
        )
    to_text = bytes.decode if values.dtype.kind == "S" else str
    try:
        return [to_text(value).strip() for value in values.tolist()]
    except UnicodeDecodeError:
        raise InputError(
            f"{source_name}: {name} holds bytes that are not UTF-8. Save it as text, as with"
            f" np.strings.decode({name}, 'cp1252').",
            code="undecodable-bytes",
        ) from None


def _are_integers(values: np.ndarray) -> bool:
    return bool(np.isfinite(values).all() and (values == np.floor(values)).all())
