"""The values in segmentation masks, of which 255 is either the foreground or an ignored pixel."""

import numpy as np

from fedunlearn.numerics.tasks.segmentation import VOID

# The values of `data.mask_255`.
AS_FOREGROUND, AS_IGNORED = "foreground", "ignored"

# The encodings that `detect_mask_encoding` distinguishes.
WITHOUT_255 = "without_255"
BLACK_AND_WHITE = "black_and_white"  # 255 is the only positive value
CLASSES_AND_255 = "classes_and_255"
LOSSY = "lossy"  # black and white, with the intermediate values of compression or interpolation

MIN_LOSSY_PEAK = 100  # masks with no higher value besides 255 count as class numbers
MAX_ARTIFACT_INTERIOR_FRACTION = 0.1
LOSSY_SAMPLE_COUNT = 64
LOSSY_ADVICE = (
    "Threshold black and white masks, as in mask > 127. Save masks as PNG, and resize them with"
    " nearest-neighbour interpolation."
)


def detect_mask_encoding(masks: np.ndarray) -> str:
    """Return the encoding of `masks`, which have the shape (rows, ..., height, width)."""
    is_255 = masks == VOID
    highest_class = masks.max(initial=0, where=~is_255)
    if highest_class >= MIN_LOSSY_PEAK and _has_edge_artifacts(masks):
        return LOSSY
    if not is_255.any():
        return WITHOUT_255
    return CLASSES_AND_255 if highest_class > 0 else BLACK_AND_WHITE


def _has_edge_artifacts(masks: np.ndarray) -> bool:
    """Return whether most values from 1 to 254 form no regions, as real classes do.

    A pixel is interior if its right and its lower neighbor have the same value.
    """
    sample = masks[:: len(masks) // LOSSY_SAMPLE_COUNT + 1]
    pixels = sample[..., :-1, :-1]
    is_interior = (pixels == sample[..., 1:, :-1]) & (pixels == sample[..., :-1, 1:])
    is_intermediate = (pixels > 0) & (pixels < VOID)
    values = pixels[is_intermediate].astype(np.int64)
    pixel_counts = np.bincount(values)
    interior_counts = np.bincount(values, is_interior[is_intermediate])
    is_artifact = interior_counts < MAX_ARTIFACT_INTERIOR_FRACTION * pixel_counts
    return bool(2 * np.count_nonzero(is_artifact) > np.count_nonzero(pixel_counts))


def decode_masks(masks: np.ndarray, encoding: str, mask_255: str | None) -> np.ndarray:
    """Return `masks` with 255 replaced by class 1 if it is the foreground.

    `mask_255` is None in a run of format 3 or older, where each client's `encoding` decided.
    """
    is_foreground = mask_255 == AS_FOREGROUND if mask_255 else encoding == BLACK_AND_WHITE
    return np.where(masks == VOID, 1, masks) if is_foreground and encoding != WITHOUT_255 else masks
