"""Several inputs a row, sequences of any length, and outputs that hold their logits."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fedunlearn
from fedunlearn.data.sequences import PackedInputs, stack_rows
from fedunlearn.numerics.models.packing import unpack_inputs
from tests.tasks import synthetic
from tests.tasks.synthetic import make_federation

TRAIN = {"rounds": 6, "batch_size": 16, "optimizer": "adam", "lr": 0.03}


class VisitModel(nn.Module):
    """A model for labels that depend on a sum over a sequence, and on a category."""

    def __init__(self):
        super().__init__()
        self.steps, self.wards = nn.Linear(2, 8, bias=False), nn.Embedding(2, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, steps, ward):
        return SimpleNamespace(
            logits=self.head((self.steps(steps).sum(1) + self.wards(ward)).relu())
        )


class DictInputVisitModel(VisitModel):
    def forward(self, batch):
        return {"logits": super().forward(**batch).logits}


def make_visits(seed, format_item, row_count=150):
    generator, items = np.random.default_rng(seed), []
    for _ in range(row_count):
        length = 4 if seed == 1 else generator.integers(1, 7)  # client b has one length
        steps, ward = (
            generator.normal(size=(length, 2)).astype("float32"),
            int(generator.integers(2)),
        )
        items.append(format_item(steps, ward, int(steps[:, 0].sum() > 3 * ward - 1.5)))
    return items


ITEM_FORMATS = {
    "tuple": (VisitModel, lambda steps, ward, y: ((steps, ward), y), {}),
    "dict": (VisitModel, lambda steps, ward, y: ({"ward": ward, "steps": steps}, y), {}),
    "one dict": (
        DictInputVisitModel,
        lambda steps, ward, y: ({"steps": steps, "ward": ward}, y),
        {},
    ),
    "keys": (
        VisitModel,
        lambda steps, ward, y: {"steps": steps, "ward": ward, "label": y, "note": "text"},
        {"input": ["steps", "ward"]},
    ),
}


@pytest.mark.parametrize("case", ITEM_FORMATS)
@pytest.mark.integration
def test_model_with_sequence_and_scalar_inputs_trains_and_forgets(case):
    model_class, format_item, data_settings = ITEM_FORMATS[case]
    data = make_federation(make_visits, format_item=format_item)
    run = fedunlearn.Run(model_class(), **data, train=TRAIN, data=data_settings)
    assert run.train().table.retain_test_accuracy["original"] > 90
    result = run.forget(clients=["a"], method="shrink_relearn", accept=True)
    assert result.table.retain_test_accuracy["shrink_relearn"] > 85
    assert np.isfinite(result.table.marks_z["shrink_relearn"])
    if case == "dict":
        rows, labels = zip(*data["test"], strict=True)
        is_correct = run.predict(rows).idxmax(axis=1) == list(labels)
        assert 100 * is_correct.mean() == pytest.approx(
            result.table.retain_test_accuracy["shrink_relearn"]
        )


def test_named_arrays_train_and_a_missing_input_is_rejected():
    def make_arrays(seed):
        steps, ward, y = map(np.array, zip(*make_visits(1, lambda *item: item), strict=True))
        return {"steps": steps + seed / 100, "ward": ward}, y

    data = make_federation(make_arrays)
    assert (
        fedunlearn.Run(VisitModel(), **data).train(**TRAIN).table.retain_test_accuracy.item() > 90
    )
    del data["clients"]["b"][0]["ward"]
    with pytest.raises(fedunlearn.InputError, match=r"Client b.*inputs"):
        fedunlearn.Run(VisitModel(), **data).train()


def test_perplexity_is_independent_of_explicit_labels_and_padding_side():
    def make_padded_items(seed, pads_left):
        rows = []
        for row in synthetic.make_token_items(seed):
            tokens = row["input_ids"]
            padding = [0] * (10 - len(tokens))
            columns = {"input_ids": tokens, "attention_mask": [1] * len(tokens)}
            rows.append(
                row
                | {
                    key: padding + values if pads_left else values + padding
                    for key, values in columns.items()
                }
            )
        return rows

    def make_labeled_items(seed):
        return [
            row | {"labels": torch.tensor(row["input_ids"])}
            for row in synthetic.make_token_items(seed)
        ]

    model, perplexities = synthetic.Bigram(), []
    federations = [make_federation(synthetic.make_token_items), make_federation(make_labeled_items)]
    for data in federations + [
        make_federation(make_padded_items, pads_left=pads_left) for pads_left in (False, True)
    ]:
        run = fedunlearn.Run(model, **data, task="language")
        perplexities.append(run.train(rounds=2, marks=0).table.retain_test_perplexity.item())
    assert perplexities == pytest.approx(perplexities[:1] * 4, rel=1e-4)


@pytest.mark.integration
def test_hugging_face_classifier_trains_on_ragged_tokens():
    from transformers import GPT2ForSequenceClassification

    def make_labeled_items(seed):
        return [
            row | {"label": row["input_ids"][-1] % 2}
            for row in synthetic.make_token_items(seed, 100)
        ]

    config = synthetic.make_gpt2().config
    config.pad_token_id, config.vocab_size = (
        synthetic.VOCABULARY_SIZE,
        synthetic.VOCABULARY_SIZE + 1,
    )
    run = fedunlearn.Run(
        GPT2ForSequenceClassification(config), **make_federation(make_labeled_items)
    )
    assert run.train(**TRAIN | {"lr": 0.01}).table.retain_test_accuracy.item() > 95


@given(st.lists(st.lists(st.integers(0, 2**40), min_size=1, max_size=5), min_size=2, max_size=6))
def test_packing_round_trip_is_exact(rows):
    numbers = np.arange(len(rows), dtype="float32")[:, None] / 3
    x = PackedInputs.from_inputs(
        {"input_ids": stack_rows("", list(map(np.array, rows))), "number": numbers}
    )
    order = np.arange(len(rows))[:0:-1].copy()
    unpacked = unpack_inputs(x.fields, torch.from_numpy(x[order]), torch.float32)
    pairs = zip(unpacked["input_ids"], unpacked["attention_mask"], strict=True)
    assert [tokens[mask > 0].tolist() for tokens, mask in pairs] == rows[:0:-1]
    assert unpacked["input_ids"].shape[1] == max(map(len, rows[1:]))
    np.testing.assert_array_equal(unpacked["number"], numbers[order])
