import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

from fedunlearn.core.config.schema import DataConfig
from fedunlearn.core.errors import InputError
from fedunlearn.data import sources
from fedunlearn.data.client_paths import find_client_paths
from fedunlearn.data.targets import decode_targets
from tests.federations import CLIENT_NAMES, Run, make_blobs, select_custom_model

IMAGE_FORMATS = [("RGB", (8, 8), "png")] * 3 + [
    ("L", (8, 8), "JPG"),
    ("RGBA", (11, 5), "png"),
    ("P", (9, 9), "gif"),
]


def make_image(generator, bright, mode="RGB", size=(8, 8)):
    pixels = generator.integers(60, size=(*size, 3)) + 150 * bright
    return Image.fromarray(pixels.astype("uint8")).convert(mode)


@pytest.fixture
def image_settings(tmp_path):
    generator = np.random.default_rng(0)
    for client, classes in {
        "a": ["dark", "light"],
        "b": ["light"],
        "test": ["dark", "light"],
    }.items():
        for label in classes:
            (directory := tmp_path / "images" / client / label).mkdir(parents=True)
            for number in range(48):
                mode, size, suffix = IMAGE_FORMATS[number % len(IMAGE_FORMATS)]
                make_image(generator, label == "light", mode, size).save(
                    directory / f"{number}.{suffix}"
                )
            for name in (".DS_Store", "._0.png", "Thumbs.db", "../notes.txt"):
                (directory / name).write_text("x")
    return [
        "data=files",
        f"data.path={tmp_path / 'images'}",
        f"data.test={tmp_path / 'images/test'}",
    ]


@pytest.mark.integration
def test_directories_of_mixed_image_formats_train_and_forget(run, image_settings, tmp_path):
    run.train(
        *image_settings, "model=cnn", "train.rounds=15", "train.batch_size=16", "train.lr=0.02"
    )
    assert run.manifest["model"]["shape"] == [3, 8, 8]
    assert run.manifest["model"]["labels"] == ["dark", "light"]
    assert run.results["original"]["metrics"]["retain_test_accuracy"] == 100
    run("forget", run.write_samples("a,dark/0.png", "b,light/3.JPG"))
    (tmp_path / "images/b/light/1.png").write_text("truncated")
    assert "light/1.png is damaged" in run("audit", expect=2).text


def test_16_bit_depth_and_exif_rotation_are_decoded(tmp_path):
    (tmp_path / "x").mkdir()
    Image.fromarray(np.full((2, 4), 13107, "uint16")).save(tmp_path / "x/deep.png")
    rotated, exif = Image.fromarray(np.arange(8, dtype="uint8").reshape(4, 2)), Image.Exif()
    exif[274] = 6
    rotated.save(tmp_path / "x/turned.png", exif=exif)
    deep, upright = sources.read_data_source(tmp_path, DataConfig(), "").x[np.arange(2)]
    assert np.allclose(deep, 0.2) and np.allclose(255 * upright, [[6, 4, 2, 0], [7, 5, 3, 1]])


class DictDataset(Dataset):
    """Items are dicts, as in a partition of Flower Datasets."""

    def __init__(self, seed, noise=0.0):
        (self.x, self.y), self.noise = make_blobs(200, seed), noise

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return {
            "features": torch.tensor(self.x[index]) + (self.noise and torch.rand(1)),
            "kind": self.y[index],
        }


def make_partitions():
    return {name: DictDataset(seed) for seed, name in enumerate(CLIENT_NAMES)}


@pytest.mark.integration
def test_uncached_dataset_gives_the_same_model(tmp_path, monkeypatch):
    settings = "data=files", f"data.function={__name__}.make_partitions", "data.label=kind"
    cached_run, uncached_run = Run(tmp_path / "cached"), Run(tmp_path / "uncached")
    for run in (cached_run, uncached_run):
        run.train(*settings, *select_custom_model("build_mlp"), "train.rounds=3")
        run("forget", "request.clients=[east]", "request.classes=[1]", "accept=true")
        monkeypatch.setattr(sources, "CACHE_BYTES", 0)
    assert cached_run.model == uncached_run.model
    assert not isinstance(
        sources.read_data_source(DictDataset(0), DataConfig(label="kind"), "", 0).x, np.ndarray
    )


def test_all_source_types_give_the_same_samples():
    x, y = make_blobs(20, 0)
    tensors = TensorDataset(torch.tensor(x), torch.tensor(y))
    for source in (
        (x, y),
        tensors,
        Subset(tensors, range(20)),
        DataLoader(tensors),
        list(zip(x, y.astype(str), strict=True)),
    ):
        dataset = sources.read_data_source(source, DataConfig(), "")
        labels = (
            [int(dataset.labels[index]) for index in dataset.y]
            if dataset.labels
            else dataset.y.tolist()
        )
        assert np.array_equal(dataset.x[np.arange(20)], x) and labels == y.tolist()
    assert sources.read_data_source(
        (tensors, Subset(tensors, [0])), DataConfig(), ""
    ).holdout_mask.tolist() == [0] * 20 + [1]


@pytest.mark.parametrize(
    ("source", "label", "expected_error"),
    [
        (DictDataset(0, noise=1), "kind", "random-items-need-ids"),
        (DictDataset(0), "label", "Set data.label to one of: features, kind"),
        ([(np.zeros((2, 2)), 0), (np.zeros((2, 3)), 1)], "label", "shapes"),
        (iter([]), "label", "unsupported-data-source"),
    ],
)
def test_invalid_datasets_are_rejected(source, label, expected_error):
    with pytest.raises(InputError, match=expected_error):
        sources.read_data_source(source, DataConfig(label=label), "Its data")


def save_images(directory, images):
    for name, values in images.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(values).save(directory / name)
    return directory


@pytest.mark.parametrize(
    ("values", "dtype", "image_range"),
    [
        ([0, 0.2, 1], "float32", None),
        ([0, 51, 255], "float32", None),
        ([0, 13107, 65535], "int32", None),
        ([np.nan, 840, 9000], "float32", [300, 3000]),
        ([-1000, -800, 0], "int32", [-1000, 0]),
        ([0, 819, 4095], "uint16", [0, 4095]),
    ],
)
def test_high_bit_depth_images_keep_their_contrast(tmp_path, values, dtype, image_range):
    save_images(tmp_path, {"x/0.tif": np.array([values], dtype)})
    for source in (tmp_path, [(Image.fromarray(np.array([values], dtype)), "x")]):
        dataset = sources.read_data_source(source, DataConfig(image_range=image_range), "")
        assert np.allclose(dataset.x[np.arange(1)], [0, 0.2, 1], atol=1e-4)


@pytest.mark.parametrize(
    ("values", "dtype"), [([300, 3000], "float32"), ([0, 1.5], "float32"), ([-9, 0], "int32")]
)
def test_unknown_pixel_range_is_not_guessed(tmp_path, values, dtype):
    with pytest.raises(InputError, match=r"data\.image_range"):
        sources.read_data_source(
            save_images(tmp_path, {"x/0.tif": np.array([values], dtype)}), DataConfig(), ""
        )


@pytest.mark.parametrize(
    ("names", "labels", "holdout_mask"),
    [
        (["Test/cat", "train/dog", "val/dog"], ["cat", "dog", "dog"], [True, False, True]),
        (["train/cat", "train/dog"], ["cat", "dog"], None),
        (["car/red", "train/steam"], ["car", "train"], None),
        (["train"], ["train"], None),
    ],
)
def test_split_directories_determine_labels_and_holdout(tmp_path, names, labels, holdout_mask):
    save_images(tmp_path, {f"{name}/0.png": np.zeros((2, 2), "uint8") for name in names})
    dataset = sources.read_data_source(tmp_path, DataConfig(), "")
    assert [dataset.labels[index] for index in dataset.y] == labels
    assert np.array_equal(dataset.holdout_mask, holdout_mask)
    assert dataset.ids.tolist() == [f"{name}/0.png" for name in names]


def test_split_without_class_directories_is_rejected(tmp_path):
    save_images(
        tmp_path, dict.fromkeys(["train/cat/0.png", "test/0.png"], np.zeros((2, 2), "uint8"))
    )
    with pytest.raises(InputError, match="split into test, train"):
        sources.read_data_source(tmp_path, DataConfig(), "")


def test_unsupported_image_formats_are_reported(tmp_path):
    save_images(tmp_path, dict.fromkeys(["a/x/0.png", "b/x/0.png"], np.zeros((2, 2), "uint8")))
    (tmp_path / "c/x").mkdir(parents=True)
    for name in "bc":
        (tmp_path / name / "x/1.dcm").touch()
    notes = []
    assert list(find_client_paths(tmp_path, None, notes.append)) == ["a", "b"]
    assert "not read: c." in notes[0] and "DICOM: b." in notes[1]


@pytest.mark.parametrize(
    ("x", "shapes"),
    [
        ([np.ones(2), np.ones(3)], [(2,), (3,)]),
        ((torch.ones(2), torch.ones(1, 2)), [(2,), (1, 2)]),
        ({"scan": np.ones(2), "age": 3}, [(2,), ()]),
    ],
)
def test_items_with_two_inputs(x, shapes):
    dataset = sources.read_data_source([(x, 0)], DataConfig(), "")
    assert [field.shape for field in dataset.x.fields] == shapes


def test_second_input_in_the_label_position_is_reported():
    dataset = sources.read_data_source(
        [(np.ones(2), np.ones(3), 0)], DataConfig(), "Its data"
    ).split_holdout(0, 0)
    with pytest.raises(InputError, match=r"\(\(a, b\), label\)"):
        decode_targets(dataset, "classification")


@pytest.mark.parametrize("noise", [0, 1])
def test_augmenting_dataset_is_not_deterministic(noise):
    config = DataConfig(label="kind", id="kind")
    dataset = sources.read_data_source(DictDataset(0, noise), config, "", 0)
    assert dataset.x.deterministic == (noise == 0)
