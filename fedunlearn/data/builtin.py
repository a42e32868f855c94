"""The built-in data sets: images, and points in the plane."""

from contextlib import suppress
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
from PIL import Image

from fedunlearn.core.atomic import open_atomically
from fedunlearn.core.config.schema import DataConfig
from fedunlearn.core.errors import InputError
from fedunlearn.core.seeds import derive_seed
from fedunlearn.data import images
from fedunlearn.data.npz import read_arrays

Split = tuple[np.ndarray, np.ndarray]
Points = tuple[np.ndarray, np.ndarray, np.ndarray]  # coordinates, classes and subclasses

# Fixed constants, since statistics of the training rows would keep a trace of forgotten ones.
_MEAN_AND_DEVIATION = {
    "digits": (5.0, 6.0),
    "mnist": (33.0, 79.0),
    "fashion_mnist": (73.0, 90.0),
    "cifar10": (121.0, 64.0),
    "cifar100": (122.0, 68.0),
    "svhn": (115.0, 51.0),
    "tiny_imagenet": (113.0, 71.0),
}
TINY_IMAGENET_URL = "https://cs231n.stanford.edu/tiny-imagenet-200.zip"

TRAINING_POINT_COUNT, CORE_FRACTION = 15_000, 0.3


def load_pixels(config: DataConfig) -> tuple[Split, Split]:
    """Return the training and the test split, as uint8 images with channels last."""
    if config.name == "digits":
        return _load_digits()
    cache_path = Path(config.root) / f"{config.name}.npz"
    if cache_path.exists():
        x, y, test_x, test_y = read_arrays(
            cache_path, ["x_train", "y_train", "x_test", "y_test"]
        ).values()
        return (x, y), (test_x, test_y)
    train, test = _decode_split(config, "train"), _decode_split(config, "test")
    with suppress(OSError), open_atomically(cache_path) as file:  # the root may be read-only
        np.savez(file, x_train=train[0], y_train=train[1], x_test=test[0], y_test=test[1])
    return train, test


def normalize_pixels(name: str, pixels: np.ndarray) -> np.ndarray:
    """Standardize `pixels` with the constants of the data set `name`, and move channels first."""
    mean, deviation = _MEAN_AND_DEVIATION[name]
    scaled = np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32)
    scaled -= mean
    scaled /= deviation
    return scaled


def _load_digits() -> tuple[Split, Split]:
    """Read scikit-learn's file of digits. Importing its loader would take a second."""
    path = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    table = np.loadtxt(str(path), np.uint8, delimiter=",")
    x, y = table[:, :-1].reshape(-1, 8, 8, 1), table[:, -1].astype(np.int64)
    is_test = np.arange(len(y)) % 5 == 0
    return (x[~is_test], y[~is_test]), (x[is_test], y[is_test])


def _decode_split(config: DataConfig, split: str) -> Split:
    from torchvision import datasets

    class_name = "FashionMNIST" if config.name == "fashion_mnist" else config.name.upper()
    split_argument = {"split": split} if config.name == "svhn" else {"train": split == "train"}
    try:
        if config.name == "tiny_imagenet":
            return _load_tiny_imagenet(config, split)
        source = getattr(datasets, class_name)(
            config.root, download=config.download, **split_argument
        )
    except (RuntimeError, OSError) as error:
        if config.download:
            raise InputError(
                f"Could not download {config.name}: {error}", code="download-failed"
            ) from error
        raise InputError(
            f"There is no {config.name} in {config.root}. Set data.root to the directory that"
            " contains it, or add data.download=true.",
            code="dataset-not-found",
        ) from error
    if config.name == "svhn":
        return source.data.transpose(0, 2, 3, 1), source.labels
    pixels = np.asarray(source.data)
    return pixels.reshape(*pixels.shape[:3], -1), np.asarray(source.targets)


def _load_tiny_imagenet(config: DataConfig, split: str) -> Split:
    """Load a split of Tiny ImageNet. Its test set has no labels, so the validation set is used."""
    from torchvision.datasets.utils import download_and_extract_archive

    directory = Path(config.root, "tiny-imagenet-200")
    if config.download and not directory.exists():
        download_and_extract_archive(TINY_IMAGENET_URL, config.root)
    classes = sorted((directory / "wnids.txt").read_text().split())
    if split == "train":
        labeled_paths = [
            (path, name)
            for name in classes
            for path in sorted((directory / "train" / name).rglob("*.JPEG"))
        ]
        # Shuffled, so that `data.limit` does not leave out whole classes.
        labeled_paths = [
            labeled_paths[index]
            for index in np.random.default_rng(0).permutation(len(labeled_paths))
        ]
    else:
        lines = map(str.split, (directory / "val" / "val_annotations.txt").read_text().splitlines())
        labeled_paths = [(directory / "val" / "images" / line[0], line[1]) for line in lines]
    pixels = np.stack(
        [images.decode_image(Image.open(path), (3, 64, 64)) for path, _ in labeled_paths]
    )
    return pixels.transpose(0, 2, 3, 1), np.array(
        [classes.index(name) for _, name in labeled_paths]
    )


def load_points(name: str, seed: int) -> tuple[Points, Points]:
    """Return the training and test splits of `moons` or `blobs`, sized as in the SALSA paper."""
    generator = np.random.default_rng(derive_seed(seed, name))
    draw, test_count = (_draw_moons, 1500) if name == "moons" else (_draw_blobs, 1000)
    return draw(TRAINING_POINT_COUNT, generator), draw(test_count, generator)


def _draw_moons(count: int, generator: np.random.Generator) -> Points:
    """Draw scikit-learn's two interlocking half circles, and a third that continues them."""
    y, angle = generator.permutation(count) % 3, generator.uniform(0, np.pi, count)
    height = np.where(y == 1, 0.5 - np.sin(angle), np.sin(angle))
    x = np.stack([np.cos(angle) + 1.25 * (y - 1), height - 0.25], 1)
    return (x + generator.normal(0, 0.06, x.shape)).astype(np.float32), y, y


def _draw_blobs(count: int, generator: np.random.Generator) -> Points:
    """Draw two Gaussians, each cut at a radius: a class is one's core and the other's rim.

    Subclasses 0 and 1 are the core and the rim of class 0, and 2 and 3 those of class 1.
    """
    side, x = generator.permutation(count) % 2, generator.normal(size=(count, 2))
    rim = (x**2).sum(1) > -2 * np.log(1 - CORE_FRACTION)
    y = (side + rim) % 2
    x = 0.6 * (x + np.where(side, 2.5, -2.5)[:, None])
    return x.astype(np.float32), y, 2 * y + rim
