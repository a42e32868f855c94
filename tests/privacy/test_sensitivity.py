"""One added row moves a DP-SGD step by at most `privacy.clip`, and changes no exact reply."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

import fedunlearn
from fedunlearn.core.config.schema import ModelSpec
from fedunlearn.core.errors import InputError
from fedunlearn.core.requests import Selection
from fedunlearn.data.client_dataset import ClientDataset
from fedunlearn.federation.client.training_record import TrainingRecord
from fedunlearn.messages import ClientMetadata
from fedunlearn.numerics.tasks.classification import CROSS_ENTROPY
from fedunlearn.numerics.training import dp_sgd
from fedunlearn.privacy.differential_privacy import accounting
from tests.privacy.recording import flatten_weights, record_replies
from tests.tasks import synthetic

ROW_COUNT, CLIP = 40, 0.01  # so small that every row's gradient is clipped
BINARY_LABELS = np.arange(ROW_COUNT) % 4 == 0


@pytest.fixture(autouse=True)
def skip_noise_calibration(monkeypatch):
    """Replace the search for the noise multiplier, which takes most of a tiny run's time."""
    monkeypatch.setattr(accounting, "get_noise_multiplier", lambda *_: 5.0)


class MeanPooling(nn.Module):
    """Averages over all steps, so that any padding changes its output."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(4, 2)

    def forward(self, steps):
        return self.head(self.encoder(steps).mean(1))


class TokensAndFeatures(MeanPooling):
    def __init__(self):
        super().__init__(nn.Embedding(20, 4))
        self.features = nn.Linear(3, 2)

    def forward(self, tokens, features):
        return super().forward(tokens) + self.features(features)


class ImageAndFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(19, 2)

    def forward(self, image, features):
        return self.head(torch.cat([image.flatten(1), features], 1))


def compute_step_errors(outputs, targets):
    return (outputs[..., 0] - targets).square()


def draw_floats(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def make_tokens(lengths):
    return [(np.arange(length) + index) % 20 for index, length in enumerate(lengths)]


def add_labels(inputs):
    return [(x, int(index % 4 == 0)) for index, x in enumerate(inputs)]


def make_image(values):
    return Image.fromarray(np.asarray(values))


def make_table(**columns):
    table = pd.DataFrame({"size": draw_floats(ROW_COUNT), "label": BINARY_LABELS.astype(int)})
    return table.assign(**columns)


def make_table_case(values, added_value, public_values, **data):
    table = make_table(column=values)
    added = pd.DataFrame({"size": [1e9], "label": [1], "column": [added_value]})
    settings = {"test": make_table(column=public_values), "data": data}
    return "mlp", table, pd.concat([table, added]), settings


def make_item_case(model, items, added_item, **settings):
    return model, items, [added_item, *items], settings


def make_array_case(model, x, y, added_target, **settings):
    extended = np.concatenate([x, 1e3 * x[:1]]), np.concatenate([y, [added_target]])
    return model, (x, y), extended, settings


def make_mask_case(value, added_value, output_count, **settings):
    images = draw_floats(ROW_COUNT, 1, 4, 4)
    masks = value * (images[:, 0] > 0.5)
    model, added = nn.Conv2d(1, output_count, 1), np.full((4, 4), added_value)
    return make_array_case(model, images, masks, added, task="segmentation", **settings)


def make_token_case(lengths):
    added = np.ones(200, int), 1
    return make_item_case(MeanPooling(nn.Embedding(20, 4)), add_labels(make_tokens(lengths)), added)


def make_tagging_case(lengths):
    items = [(draw_floats(length, 3), draw_floats(length)) for length in lengths]
    added = draw_floats(50, 3), draw_floats(50)
    return make_item_case(nn.Linear(3, 1), items, added, task=compute_step_errors)


def make_language_case(model, lengths):
    items = [{"input_ids": tokens} for tokens in make_tokens(lengths)]
    return make_item_case(model, items, {"input_ids": np.arange(10)}, task="language")


def make_image_case(images, added_image, **data):
    items = add_labels(map(make_image, images))
    return make_item_case("mlp", items, (make_image(added_image), 1), data=data)


EQUAL_LENGTHS, MIXED_LENGTHS = [5] * ROW_COUNT, [5, 9] * (ROW_COUNT // 2)
FEATURES, FLOAT_IMAGES = draw_floats(ROW_COUNT, 3), draw_floats(ROW_COUNT, 4, 4)
NUMBERS, ISO_DATES = draw_floats(ROW_COUNT) + 1, ["2024-01-02", "2024-02-01"] * (ROW_COUNT // 2)
DAY_FIRST_DATES = ["02/01/2024", "01/02/2024"] * (ROW_COUNT // 2)

# Each returns a model, a client's data without and with the added row, and further settings.
CASES = {
    "new class": lambda: make_array_case("mlp", FEATURES, BINARY_LABELS.astype(int), 7),
    "regression": lambda: make_array_case("mlp", FEATURES, NUMBERS, 1e9, task="regression"),
    "multilabel": lambda: make_array_case(
        "mlp", FEATURES, FEATURES.round(), [1, 1, 1], task="multilabel"
    ),
    "custom loss": lambda: make_array_case(
        nn.Linear(3, 1), FEATURES, NUMBERS, 1e9, task=synthetic.compute_pinball_loss
    ),
    "black and white masks": lambda: make_mask_case(255, 1, 2),
    "one output channel": lambda: make_mask_case(255, 1, 1),
    "ignored pixels": lambda: make_mask_case(255, 1, 2, data={"mask_255": "ignored"}),
    "new mask class": lambda: make_mask_case(1, 9, 3),
    "tokens of equal length": lambda: make_token_case(EQUAL_LENGTHS),
    "tokens of mixed lengths": lambda: make_token_case(MIXED_LENGTHS),
    "vector sequences": lambda: make_item_case(
        MeanPooling(nn.Linear(3, 4)),
        add_labels(draw_floats(ROW_COUNT, 5, 3)),
        (draw_floats(50, 3), 1),
    ),
    "tokens and features": lambda: make_item_case(
        TokensAndFeatures(),
        add_labels(zip(make_tokens(EQUAL_LENGTHS), FEATURES, strict=True)),
        ((np.ones(50, int), FEATURES[0]), 1),
    ),
    "targets of equal length": lambda: make_tagging_case(EQUAL_LENGTHS),
    "targets of mixed lengths": lambda: make_tagging_case(MIXED_LENGTHS),
    "language": lambda: make_language_case(synthetic.Bigram(), EQUAL_LENGTHS),
    "hugging face": lambda: make_language_case(
        synthetic.make_gpt2(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0), MIXED_LENGTHS
    ),
    "integer row among floats": lambda: make_item_case(
        nn.Linear(3, 2), add_labels(FEATURES), ([1, 0, 1], 1)
    ),
    "float pixels": lambda: make_image_case(FLOAT_IMAGES, 255 * FLOAT_IMAGES[0]),
    "16-bit pixels": lambda: make_image_case(
        (65_535 * FLOAT_IMAGES).astype(np.uint16), FLOAT_IMAGES[0]
    ),
    "image size": lambda: make_image_case(
        FLOAT_IMAGES, np.zeros((9, 7, 3), np.uint8), image_shape=[1, 4, 4]
    ),
    "image and features": lambda: make_item_case(
        ImageAndFeatures(),
        add_labels(zip(map(make_image, FLOAT_IMAGES), FEATURES, strict=True)),
        ((make_image(255 * FLOAT_IMAGES[0]), FEATURES[0]), 1),
    ),
    "empty column": lambda: make_table_case(np.nan, 3.0, NUMBERS),
    "row number column": lambda: make_table_case(np.arange(ROW_COUNT), 0, 20 * NUMBERS),
    "new category": lambda: make_table_case("home", "ward", ["home", "clinic"] * 20),
    "decimal comma": lambda: make_table_case("1", "1,5", NUMBERS),
    "stated date order": lambda: make_table_case(
        DAY_FIRST_DATES, "13/01/2024", ISO_DATES, date_format="%d/%m/%Y"
    ),
}


def create_run(model, source, data=(), privacy=(), **settings):
    is_classification = "task" not in settings
    privacy = {"epsilon": 50, "clip": CLIP, "labels": [0, 1] * is_classification, **dict(privacy)}
    data, clients = {"holdout": 0, **dict(data)}, {"clinic": source}
    return fedunlearn.Run(model, clients, engine="inline", privacy=privacy, data=data, **settings)


def measure_first_step(monkeypatch, model, source, **settings):
    """Return one full-batch step's clipped sum, and all that is sent or stored without noise."""
    chunk_sums, clipped_sum, train = [], dp_sgd.sum_clipped_gradients, dp_sgd.train_privately

    def record_chunk(*arguments):
        chunk_sums.append(flatten_weights(result := clipped_sum(*arguments)))
        return result

    def record_step(*arguments, **options):
        chunk_sums.clear()  # of the server's check on synthetic rows
        train(*arguments, **options)

    with record_replies(monkeypatch) as replies, monkeypatch.context() as patch:
        patch.setattr(dp_sgd, "sum_clipped_gradients", record_chunk)
        patch.setattr(dp_sgd, "train_privately", record_step)
        run = create_run(model, source, **settings)
        run.train(rounds=1, batch_size=1000)
    metadata_replies = [
        reply.decode(ClientMetadata) for reply in replies if reply.kind == "query.survey"
    ]
    exact_parts = [replace(metadata, retained=0) for metadata in metadata_replies]
    spec = json.loads((run.dir / "run.json").read_text())["model"]
    return np.sum(chunk_sums, 0), (exact_parts, spec)


def assert_bounded_sensitivity(monkeypatch, model, source, extended_source, settings):
    first_sum, first_release = measure_first_step(monkeypatch, model, source, **settings)
    second_sum, second_release = measure_first_step(monkeypatch, model, extended_source, **settings)
    assert np.linalg.norm(first_sum) > 2 * CLIP
    assert np.linalg.norm(first_sum - second_sum) <= 1.001 * CLIP
    assert first_release == second_release


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(name, marks=[pytest.mark.integration] if name == "hugging face" else [])
        for name in CASES
    ],
)
def test_one_added_row_has_bounded_sensitivity(monkeypatch, case):
    torch.manual_seed(0)
    assert_bounded_sensitivity(monkeypatch, *CASES[case]())


def write_images(directory, added_paths=()):
    paths = [f"train/{int(label)}/{index}.png" for index, label in enumerate(BINARY_LABELS)]
    paths += [path.replace(".png", "b.png") for path in paths]
    for index, path in enumerate([*paths, *added_paths]):
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        make_image((255 * FLOAT_IMAGES[index % ROW_COUNT]).astype(np.uint8)).save(directory / path)
    return directory


def test_first_held_out_image_does_not_change_the_holdout_of_others(monkeypatch, tmp_path):
    sources = write_images(tmp_path / "a"), write_images(tmp_path / "b", ["test/1/0.png"])
    assert_bounded_sensitivity(monkeypatch, "mlp", *sources, {"data": {"holdout": 0.2}})


@pytest.mark.parametrize(
    ("make_case", "code", "value"),
    [
        (
            lambda: make_image_case(FLOAT_IMAGES, draw_floats(9, 7)),
            "dp-image-size",
            "data.image_shape",
        ),
        (
            lambda: make_table_case(DAY_FIRST_DATES, "13/01/2024", ISO_DATES),
            "dp-date-format-required",
            "data.date_format",
        ),
        (
            lambda: make_table_case(
                DAY_FIRST_DATES, "01/13/2024", ISO_DATES, date_format="%d/%m/%Y"
            ),
            "dp-date-format-required",
            "data.date_format",
        ),
        (lambda: make_table_case("home", "ward", NUMBERS), "column-type-mismatch", "numbers"),
        (
            lambda: make_mask_case(1, [0, 1, 1, 255], 2),
            "mask-255-conflict",
            "data.mask_255=ignored",
        ),
        (
            lambda: make_item_case(nn.Linear(3, 2), add_labels(FEATURES), (draw_floats(4), 1)),
            "dp-variable-length",
            "",
        ),
    ],
)
def test_rows_that_contradict_the_public_form_are_rejected(tmp_path, make_case, code, value):
    model, _, source, settings = make_case()
    with pytest.raises(InputError, match=rf"{value}.*\[{code}\]"):
        create_run(model, source, dir=tmp_path / "run", **settings).train(rounds=1)
    assert not (tmp_path / "run" / "run.json").exists()


@pytest.mark.integration
def test_default_model_takes_mask_classes_from_public_settings():
    source = synthetic.make_segmentation_data(0, ROW_COUNT)
    with pytest.raises(InputError, match=r"privacy\.labels=\[0,1,2\].*\[mask-class-out-of-range\]"):
        create_run("unet", source, task="segmentation").train(rounds=1)
    for settings in (
        {"privacy": {"labels": [0, 1, 2]}},
        {"test": synthetic.make_segmentation_data(1, 4)},
    ):
        run = create_run("unet", source, task="segmentation", **settings)
        run.train(rounds=1, batch_size=4, epochs=0.1)
        assert run.model(torch.from_numpy(source[0][:1])).shape[1] == 3


def compute_cox_losses(outputs, targets):
    risks, times = outputs[:, 0], targets[:, 0]
    return risks[None].masked_fill(times[None] < times[:, None], -1e9).logsumexp(1) - risks


def compute_balanced_losses(outputs, targets):
    return (outputs - targets).square() / (1 + targets.mean())


@pytest.mark.parametrize("loss", [compute_cox_losses, compute_balanced_losses])
def test_loss_that_couples_rows_is_rejected(loss):
    with pytest.raises(InputError, match="dp-coupled-loss"):
        create_run(nn.Linear(3, 2), (FEATURES, FEATURES[:, :2]), task=loss).train(rounds=1)


class DataDependentModel(nn.Linear):
    """Branches on its input, which `vmap` cannot, and stores that input in a buffer."""

    def __init__(self):
        super().__init__(3, 2)
        self.register_buffer("previous_row", torch.zeros(1, 3))

    def forward(self, x):
        outputs = super().forward((x if x.sum() > 1.5 else -x) + self.previous_row)
        self.previous_row.copy_(x)
        return outputs


def test_gradients_without_vmap_equal_those_of_a_new_model_for_each_row():
    model, inputs, labels = (
        DataDependentModel(),
        torch.from_numpy(FEATURES[:6]),
        torch.arange(6) % 2,
    )
    gradients = dp_sgd.compute_row_gradients(model, inputs, labels, CROSS_ENTROPY)
    assert not model.previous_row.any()
    for index in range(6):
        model.previous_row.zero_()
        loss = nn.functional.cross_entropy(model(inputs[None, index]), labels[None, index])
        (expected,) = torch.autograd.grad(loss, model.weight)
        torch.testing.assert_close(gradients["weight"][index], expected)


@pytest.mark.integration
def test_bert_with_default_attention_trains():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    model = BertForSequenceClassification(BertConfig(vocab_size=20, num_hidden_layers=1, **sizes))
    items = [{"input_ids": x, "label": y} for x, y in add_labels(make_tokens(MIXED_LENGTHS))]
    run = create_run(model, items)
    run.train(rounds=1, batch_size=8, epochs=0.2)
    assert not torch.equal(run.model.classifier.weight, model.classifier.weight)


@pytest.mark.parametrize("selection", [Selection(ids=["0"]), Selection(classes=[1])])
@pytest.mark.parametrize("added_label", [0, 1])
def test_added_row_does_not_change_which_copies_are_forgotten(tmp_path, selection, added_label):
    """All rows have equal features. Only row 0 and the added row were trained on."""
    spec = ModelSpec(
        name="mlp",
        target=None,
        arguments={},
        search_path=None,
        shape=[3],
        integer_inputs=False,
        classes=2,
        seed=0,
    )
    labels, ids = np.array([0, 0, 0, added_label]), np.array(["0", "1", "2", "00"])

    def select_rows(row_count):
        x = FEATURES[[0] * row_count]
        record = TrainingRecord.read(tmp_path / "missing.rows")
        record.update_versions(
            ClientDataset(x, labels[:row_count], ids[:row_count], np.zeros(row_count, bool)), spec
        )
        record.last_trained[record.current_versions[::3]] = 0
        return record.match_selection(selection, independent=True)[record.current_versions].tolist()

    assert select_rows(3) == select_rows(4)[:3] == [bool(selection.ids)] * 3
