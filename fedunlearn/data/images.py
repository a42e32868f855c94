"""A directory of images with one subdirectory for each class, decoded batch by batch."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fedunlearn.core.errors import InputError, format_list
from fedunlearn.core.names import encode_labels, normalize_unicode
from fedunlearn.data.client_dataset import SourceDataset
from fedunlearn.data.inputs import RowwiseArray
from fedunlearn.data.sample_ids import build_id_array

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
TRAINING_SPLITS = {"train", "training"}
HOLDOUT_SPLITS = {"test", "testing", "val", "valid", "validation", "dev", "eval", "holdout"}
MAX_SIDE_LENGTH = 224
GRAYSCALE_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "F")

Shape = tuple[int, ...]

Range = tuple[float, float]
MIN_BYTE_PEAK = 16  # float images count as 0 to 255 only if some pixel is at least this bright


class PixelRangeTracker:
    """Tracks the extreme pixel values in a client's images of floats or signed integers.

    Such files do not state which values are black and white, and all must be scaled equally.
    """

    def __init__(self) -> None:
        self.extremes_by_mode: dict[str, list[float]] = {"F": [], "I": []}

    def add_image(self, image: Image.Image) -> None:
        """Record the minimum and maximum of `image`, if it has floats or signed integers."""
        if image.mode in self.extremes_by_mode:
            values = np.asarray(image)
            self.extremes_by_mode[image.mode] += [float(values.min()), float(values.max())]

    def infer_range(self, source_name: object, image_range: Sequence[float] | None) -> Range | None:
        """Return the values of black and white, or None for those of 8-bit or 16-bit images.

        `image_range`, the setting `data.image_range`, takes precedence.
        """
        if image_range:
            return image_range[0], image_range[1]
        floats, integers = (
            np.array(self.extremes_by_mode["F"]),
            np.array(self.extremes_by_mode["I"]),
        )
        if len(floats) and not len(integers) and _is_within_range(floats, 1):
            return 0, 1
        has_byte_range = not len(floats) or (
            _is_within_range(floats, 255) and floats.max() >= MIN_BYTE_PEAK
        )
        if has_byte_range and _is_within_range(integers, 2**16 - 1):
            return None
        raise InputError(
            f"{source_name} has images of floats or signed integers, on an unknown scale. Say which"
            " values are black and white, as in data.image_range=[-1000,400].",
            code="image-range-required",
        )


def _is_within_range(values: np.ndarray, max_value: int) -> bool:
    return bool(((values >= 0) & (values <= max_value)).all())


def is_hidden(name: str) -> bool:
    """Return whether `name` is a file or directory of an operating system or editor."""
    return name.startswith((".", "~$", "__MACOSX", "__pycache__", "@eaDir"))


def iterate_image_files(directory: Path) -> Iterator[Path]:
    """Yield the image files in the subdirectories of `directory`, at any depth."""
    for subdirectory in sorted(directory.iterdir()):
        for path in sorted(subdirectory.rglob("*")):
            if _is_visible_image(path.relative_to(directory)):
                yield path


def list_image_names(directory: Path) -> list[str]:
    """Return the relative paths of the image files in `directory` and its subdirectories."""
    files = [*sorted(directory.iterdir()), *iterate_image_files(directory)]
    paths = (path.relative_to(directory) for path in files if path.is_file())
    return [path.as_posix() for path in paths if _is_visible_image(path)]


def _is_visible_image(relative_path: Path) -> bool:
    has_hidden_part = any(map(is_hidden, relative_path.parts))
    return relative_path.suffix.lower() in IMAGE_SUFFIXES and not has_hidden_part


def get_natural_shape(image: Image.Image) -> Shape:
    """Return (channels, height, width) of `image`, scaled down to at most `MAX_SIDE_LENGTH`."""
    scale = min(1, MAX_SIDE_LENGTH / max(image.size))
    height, width = (max(1, round(scale * side)) for side in image.size[::-1])
    return 1 if image.mode in GRAYSCALE_MODES else 3, height, width


def decode_image(
    image: Image.Image, shape: Sequence[int], pixel_range: Range | None = None
) -> np.ndarray:
    """Return `image` upright, resized and channels first: uint8, or uint16 for over 8 bits."""
    channels, height, width = shape
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or (image.mode == "F" and pixel_range):
        values = np.asarray(image, np.float32)
        if pixel_range:
            values = np.asarray(np.interp(values, pixel_range, (0, 2**16 - 1)), np.float32)
            values = np.nan_to_num(values)
        resized = Image.fromarray(values).resize((width, height))
        return np.asarray(resized).clip(0, 2**16 - 1).astype(np.uint16)[None].repeat(channels, 0)
    if image.mode == "P":  # its transparency would otherwise draw a warning
        image = image.convert("RGBA")
    image = image.convert("L" if channels == 1 else "RGB").resize((width, height))
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def choose_pixel_range(source: RowwiseArray, image: Image.Image) -> Range | None:
    """Return the `pixel_range` with which `decode_image` decodes this image of `source`."""
    if not source.scales_each_image:
        return source.pixel_range
    return (0, 1) if image.mode == "F" and _is_within_range(np.asarray(image), 1) else None


def scale_to_unit_range(image: np.ndarray) -> np.ndarray:
    """Scale an image of unsigned integers to float32 in [0, 1]."""
    return image.astype(np.float32) / np.iinfo(image.dtype).max


@dataclass(frozen=True)
class ImageFiles(RowwiseArray):
    """Image files, decoded on demand. Up to `cache_bytes` of decoded images are cached."""

    directory: Path
    names: list[str]
    cache_bytes: int
    cache: dict[tuple[int, Shape, bool], np.ndarray] = field(default_factory=dict)
    resizable = True

    @property
    def shape(self) -> Shape:
        return len(self.names), *self.size

    def read_row(self, index: int) -> np.ndarray:
        """Return the image at `index` as floats in [0, 1]."""
        key = index, self.size, self.scales_each_image
        if (image := self.cache.get(key)) is None:
            with _open_image(self.directory / self.names[index]) as file:
                image = decode_image(file, self.size, choose_pixel_range(self, file))
            if (len(self.cache) + 1) * image.nbytes <= self.cache_bytes:
                self.cache[key] = image
        return scale_to_unit_range(image)


def read_images(
    directory: Path, cache_bytes: int, image_range: Sequence[float] | None
) -> SourceDataset:
    """Read a directory of images. An image's id is its relative path, such as `cat/001.png`."""
    names = [path.relative_to(directory).as_posix() for path in iterate_image_files(directory)]
    if not names:
        raise InputError(
            f"{directory} has no images in directories that are named after their class.",
            code="no-images",
        )
    classes, holdout_mask = _parse_image_paths(directory, names)
    y, labels = encode_labels(classes)
    return SourceDataset(
        open_image_files(directory, names, cache_bytes, image_range),
        y,
        build_id_array(directory, map(normalize_unicode, names)),
        holdout_mask,
        labels=labels,
    )


def open_image_files(
    directory: Path, names: list[str], cache_bytes: int, image_range: Sequence[float] | None
) -> ImageFiles:
    """Return the images with the relative paths `names`, at their most common shape."""
    shapes, range_tracker = Counter[Shape](), PixelRangeTracker()
    for name in names:
        with _open_image(directory / name) as image:
            shapes[get_natural_shape(image)] += 1
            range_tracker.add_image(image)
    shape, pixel_range = (
        shapes.most_common(1)[0][0],
        range_tracker.infer_range(directory, image_range),
    )
    return ImageFiles(
        directory,
        names,
        cache_bytes,
        size=shape,
        pixel_range=pixel_range,
        is_pixel_range_stated=bool(image_range),
        has_mixed_sizes=len(shapes) > 1,
    )


def _parse_image_paths(directory: Path, names: list[str]) -> tuple[list[str], np.ndarray | None]:
    """Return each image's label and the holdout mask, from `CLASS/...` or `SPLIT/CLASS/...`.

    A directory named `train` among other class directories is a class.
    """
    paths = [name.split("/") for name in names]
    top_names, splits = {path[0].lower() for path in paths}, TRAINING_SPLITS | HOLDOUT_SPLITS
    is_nested = all(len(path) > 2 for path in paths)
    if top_names <= splits and is_nested:
        holdout_mask = np.array([path[0].lower() in HOLDOUT_SPLITS for path in paths])
        return [path[1] for path in paths], holdout_mask if holdout_mask.any() else None
    if top_names & TRAINING_SPLITS and top_names & HOLDOUT_SPLITS:
        raise InputError(
            f"{directory} is split into {format_list(sorted(top_names & splits))}, so each of its"
            " images must be in one of these, in a directory that is named after its class.",
            code="image-outside-split",
        )
    return [path[0] for path in paths], None


class DamagedImageError(InputError):
    """A file's name can identify a person, so the public message omits it."""

    public_message = "One of its images is damaged. Its log names the file."


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise DamagedImageError(
            f"{path} is damaged, too large, or not an image.", code="damaged-image"
        ) from error
