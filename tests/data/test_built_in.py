import struct
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedunlearn.core.config.schema import PARTITIONS, BackdoorConfig, DataConfig, PartitionConfig
from fedunlearn.core.errors import InputError
from fedunlearn.data.builtin import load_pixels
from fedunlearn.data.simulated import load_built_in, partition_rows

LABELS = np.arange(2000) % 5
PIXELS = np.random.default_rng(0).integers(256, size=(4, 6, 6, 3), dtype="uint8")


def compute_class_fractions(**settings):
    parts = partition_rows(LABELS, PartitionConfig(**settings), 0)
    return np.array([np.bincount(LABELS[part], minlength=5) / len(part) for part in parts])


@given(st.sampled_from(PARTITIONS), st.integers(5, 20), st.integers(0, 99))
def test_partition_assigns_each_sample_once_with_the_largest_client_first(name, client_count, seed):
    parts = partition_rows(LABELS, PartitionConfig(name=name, clients=client_count), seed)
    assert len(parts) == client_count and len(parts[0]) == max(map(len, parts))
    assert sorted(np.concatenate(parts)) == list(range(2000))


def test_partitions_have_the_expected_class_skew():
    assert compute_class_fractions(name="iid").max() < 0.3
    assert (compute_class_fractions(name="one_class", clients=5).max(1) == 1).all()
    assert compute_class_fractions(name="preferred_class", preference=0.7).max(1) == pytest.approx(
        0.7, abs=0.02
    )
    assert compute_class_fractions(name="dirichlet", concentration=0.3).max(1).mean() > 0.5
    assert compute_class_fractions(name="dirichlet", concentration=100).max() < 0.3


def test_backdoor_changes_only_its_client_and_limit_leaves_unused_samples():
    config = DataConfig(limit=1000, backdoor=BackdoorConfig(client="1", label=4, size=2))
    poisoned = load_built_in(config, PartitionConfig(clients=2), 0)
    clean = load_built_in(DataConfig(limit=1000), PartitionConfig(clients=2), 0)
    assert np.array_equal(poisoned.clients["0"].x, clean.clients["0"].x)
    changed = poisoned.clients["1"].x != clean.clients["1"].x
    has_trigger = changed.any((1, 2, 3))
    assert has_trigger.mean() == pytest.approx(0.5, abs=0.06) and not changed[..., :-2, :].any()
    assert (poisoned.clients["1"].y[has_trigger] == 4).all()
    assert len(poisoned.backdoor_test) == (poisoned.test.y != 4).sum() and len(clean.unused) == 437


def test_mnist_files_are_decoded_once(tmp_path):
    raw = tmp_path / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for split in ("train", "t10k"):
        images = struct.pack(">4i", 2051, 4, 6, 6) + PIXELS[..., 0].tobytes()
        (raw / f"{split}-images-idx3-ubyte").write_bytes(images)
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2i4B", 2049, 4, 3, 1, 4, 1))
    for _ in range(2):
        (x, y), _ = load_pixels(DataConfig(name="mnist", root=str(tmp_path)))
        assert np.array_equal(x, PIXELS[..., :1]) and y.tolist() == [3, 1, 4, 1]
        for path in raw.iterdir():
            path.unlink()


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "svhn"])
def test_color_datasets_have_channels_last(tmp_path, monkeypatch, name):
    """torchvision checks these files' hashes, so its classes are replaced by stubs."""
    source = SimpleNamespace(data=PIXELS, targets=[1, 2, 3, 4])
    if name == "svhn":
        source = SimpleNamespace(data=PIXELS.transpose(0, 3, 1, 2), labels=np.arange(1, 5))
    monkeypatch.setattr(f"torchvision.datasets.{name.upper()}", lambda *_, **__: source)
    (x, y), _ = load_pixels(DataConfig(name=name, root=str(tmp_path)))
    assert np.array_equal(x, PIXELS) and y.tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("name", ["mnist", "fashion_mnist", "cifar10", "cifar100", "svhn"])
def test_missing_dataset_is_not_downloaded_by_default(tmp_path, name):
    with pytest.raises(InputError, match=r"data\.download=true"):
        load_pixels(DataConfig(name=name, root=str(tmp_path)))
