"""Token tasks agree with the Hugging Face model's built-in loss on each unpadded row."""

import math

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fedunlearn
from fedunlearn.data.sequences import PackedInputs, stack_rows
from fedunlearn.data.tokens import align_token_labels, move_padding_right
from fedunlearn.numerics.models.functional import call_with_parameters
from tests.tasks import synthetic
from tests.tasks.synthetic import VOCABULARY_SIZE

TRAIN = {"rounds": 2, "optimizer": "adamw", "lr": 0.02, "batch_size": 16}
MAX_LENGTH, MASK_TOKEN = 10, VOCABULARY_SIZE


def make_bert(model_class, **options):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=VOCABULARY_SIZE + 1, intermediate_size=16, **sizes, **options
    )
    return model_class(config)


def make_gpt2():
    return synthetic.make_gpt2(n_positions=16, initializer_range=0.2)


def make_items(seed, transform=dict):
    return [transform(item) for item in synthetic.make_token_items(seed, 45)]


def create_run(model, transform=dict, task="language", **settings):
    clients = {
        name: make_items(seed, transform) for seed, name in enumerate(synthetic.CLIENT_NAMES)
    }
    settings = {"task": task, "engine": "inline", "train": TRAIN} | settings
    return fedunlearn.Run(model, clients, test=make_items(9, transform), **settings)


def label_tokens(item):
    return item | {"labels": item["input_ids"]}


def mask_tokens(item):
    tokens = np.array(item["input_ids"])
    is_masked = np.arange(len(tokens)) % 3 == tokens[0] % 3
    inputs, labels = np.where(is_masked, MASK_TOKEN, tokens), np.where(is_masked, tokens, -100)
    return item | {"input_ids": inputs.tolist(), "labels": labels.tolist()}


def tag_tokens(item):
    return item | {"labels": [token % 3 for token in item["input_ids"]]}


def pad_left(item):
    item = item | {"attention_mask": [1] * len(item["input_ids"])}
    padding = [0] * (MAX_LENGTH - len(item["input_ids"]))
    return {
        key: padding + value if isinstance(value, list) else value for key, value in item.items()
    }


@torch.no_grad()
def compute_perplexity(model, items, skipped_count):
    """Weight each row's built-in loss by its label count, without the first `skipped_count`."""
    loss_sum = label_count = 0
    for item in items:
        tokens, labels = torch.tensor([item["input_ids"]]), torch.tensor([item["labels"]])
        count = int((labels[0, skipped_count:] != -100).sum())
        output = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), labels=labels)
        loss_sum, label_count = loss_sum + count * output.loss.item(), label_count + count
    return math.exp(loss_sum / label_count)


def assert_matches_built_in_loss(run, result, transform, skipped_count):
    expected = compute_perplexity(run.model, make_items(9, transform), skipped_count)
    assert result.table.retain_test_perplexity.iloc[-1] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("make_model", "transform"),
    [
        (lambda: make_bert(transformers.BertForMaskedLM), mask_tokens),
        (lambda: make_bert(transformers.BertForTokenClassification, num_labels=3), tag_tokens),
        (
            lambda: transformers.GPT2ForTokenClassification(
                synthetic.make_gpt2(num_labels=3).config
            ),
            tag_tokens,
        ),
    ],
    ids=["masked", "token classifier", "causal token classifier"],
)
@pytest.mark.integration
def test_labels_of_the_same_position_are_not_shifted(make_model, transform):
    run = create_run(make_model(), lambda item: pad_left(transform(item)))
    assert_matches_built_in_loss(run, run.train(), transform, 0)
    assert_matches_built_in_loss(run, run.forget(clients=["a"], accept=True), transform, 0)


def test_bidirectional_model_without_built_in_loss_is_not_shifted():
    class Encoder(synthetic.Bigram):
        def forward(self, input_ids, attention_mask):
            vectors = self.table(input_ids)
            return self.head(vectors + 0.1 * (vectors * attention_mask[..., None]).sum(1, True))

    run = create_run(Encoder(), tag_tokens)
    run.train(rounds=8)
    tokens = torch.arange(3, 9)[None]
    assert torch.equal(run.model(tokens, torch.ones_like(tokens)).argmax(2), tokens % 3)


@pytest.mark.parametrize("transform", [dict, label_tokens])
@pytest.mark.integration
def test_left_padding_does_not_shift_positions(transform):
    run = create_run(make_gpt2(), lambda item: pad_left(transform(item)))
    assert_matches_built_in_loss(run, run.train(), label_tokens, 1)


@pytest.mark.integration
def test_left_padding_does_not_change_a_sequence_classifier():
    config = synthetic.make_gpt2(initializer_range=0.2, pad_token_id=VOCABULARY_SIZE - 1).config
    model = transformers.GPT2ForSequenceClassification(config).eval()
    run = create_run(model, lambda item: pad_left(item) | {"label": 1}, "classification")
    run.train(rounds=1, lr=1e-4)
    rows = [{"input_ids": tokens} for tokens in ([4, 5, 6], [7, 8])]
    logits = torch.cat([run.model(torch.tensor([row["input_ids"]])).logits for row in rows])
    actual = run.predict(list(map(pad_left, rows)))
    np.testing.assert_allclose(actual, logits.detach().softmax(1), rtol=1e-4)


def test_classifier_that_reads_its_last_position_keeps_left_padding():
    class LastToken(synthetic.Bigram):
        def forward(self, input_ids):
            return super().forward(input_ids)[:, -1, :2]

    def add_label(item):
        return pad_left(item) | {"label": item["input_ids"][-1] % 2}

    run = create_run(LastToken(), add_label, "classification")
    run.train()
    row = pad_left({"input_ids": [4, 5, 6]})
    expected = run.model(torch.tensor([row["input_ids"]])).detach().softmax(1)
    np.testing.assert_allclose(run.predict([row]), expected, rtol=1e-5)


@pytest.mark.parametrize("key", ["completion_mask", "assistant_masks"])
@pytest.mark.integration
def test_loss_mask_selects_the_tokens_that_count(key):
    def add_mask(item):
        return pad_left(item | {key: [0, 0] + [1] * (len(item["input_ids"]) - 2)})

    def label_completion(item):
        return item | {"labels": [-100, -100, *item["input_ids"][2:]]}

    run = create_run(make_gpt2(), add_mask)
    assert_matches_built_in_loss(run, run.train(), label_completion, 1)


@pytest.mark.parametrize(
    ("config_name", "options", "skipped_count"),
    [
        ("PromptTuningConfig", {}, 0),
        ("PromptEncoderConfig", {"encoder_hidden_size": 8}, 0),
        ("PrefixTuningConfig", {}, 1),
    ],
)
@pytest.mark.integration
def test_prompt_learning_trains_and_forgets(config_name, options, skipped_count):
    import peft  # takes seconds, which collecting the tests should not

    config = getattr(peft, config_name)(task_type="CAUSAL_LM", num_virtual_tokens=3, **options)
    model = peft.get_peft_model(make_gpt2(), config).eval()
    initial = compute_perplexity(model, make_items(9, label_tokens), skipped_count)
    run = create_run(model, pad_left)
    result = run.train()
    assert_matches_built_in_loss(run, result, label_tokens, skipped_count)
    assert result.table.retain_test_perplexity.item() < initial
    trained = nn.utils.parameters_to_vector(run.model.parameters())
    result = run.forget(clients=["a"], method="shrink_relearn", accept=True)
    assert_matches_built_in_loss(run, result, label_tokens, skipped_count)
    assert not torch.equal(trained, nn.utils.parameters_to_vector(run.model.parameters()))


@pytest.mark.integration
def test_hessian_diagonal_of_a_left_padded_masked_model():
    model = make_bert(transformers.BertForMaskedLM).double().eval().requires_grad_(False)
    bias = model.cls.predictions.decoder.bias.requires_grad_()
    items = [mask_tokens({"input_ids": tokens}) for tokens in ([3, 4, 5, 6], [7, 8, 9])]

    expected = torch.zeros_like(bias)
    for item in items:
        logits = model(torch.tensor([item["input_ids"]])).logits[0].detach()
        probabilities = logits[torch.tensor(item["labels"]) != -100].softmax(1)
        expected += (probabilities * (1 - probabilities)).mean(0)
    rows = list(map(pad_left, items))
    batch = {key: torch.tensor([row[key] for row in rows]) for key in rows[0]}
    (actual,) = fedunlearn.hessian_diagonal(model, [batch], "exact", task="language").values()
    torch.testing.assert_close(actual, expected)


def test_functional_call_restores_a_module_with_two_names():
    layer, tied = nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)
    tied.weight = weight = layer.weight
    model, x = nn.Sequential(layer, layer, tied), torch.ones(1, 2)
    assert torch.equal(call_with_parameters(model, {"0.weight": 2 * torch.eye(2)}, (x,)), 8 * x)
    assert layer.weight is tied.weight is weight


def make_bart():
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": VOCABULARY_SIZE}
    return transformers.BartForConditionalGeneration(transformers.BartConfig(**sizes))


def add_key(key):
    return lambda item: item | {key: [1] * len(item["input_ids"])}


def shift_labels(item):
    return item | {"input_ids": item["input_ids"][:-1], "labels": item["input_ids"][1:]}


@pytest.mark.parametrize(
    ("make_model", "transform", "data", "message"),
    [
        (lambda: make_bert(transformers.BertForMaskedLM), dict, {}, "masked-labels-required"),
        (lambda: make_bert(transformers.BertLMHeadModel), dict, {}, "non-causal-attention"),
        (make_bart, label_tokens, {}, "encoder-decoder"),
        (make_bart, lambda item: item | {"labels": [1, 2]}, {}, "encoder-decoder"),
        (make_gpt2, shift_labels, {}, "shifted-labels"),
        (make_gpt2, lambda item: item | {"completion_mask": [1, 0]}, {}, "invalid-loss-mask"),
        (make_gpt2, add_key("weights"), {}, "weights.*unused-item-keys"),
        (
            make_gpt2,
            add_key("weights"),
            {"input": ["input_ids", "weights"]},
            "weights.*ignored-inputs",
        ),
    ],
)
@pytest.mark.integration
def test_unusable_input_is_rejected_before_training(make_model, transform, data, message):
    run = create_run(make_model(), transform, data=data)
    with pytest.raises(fedunlearn.InputError, match=message):
        run.train()
    assert not (run.dir / "checkpoint.safetensors").exists()


def test_ignored_keys_change_nothing():
    def add_keys(item):
        return add_key("weights")(item) | {"completion_mask": [0] * len(item["input_ids"])}

    model, data = synthetic.Bigram(), {"ignore": ["weights", "completion_mask"]}
    runs = create_run(model, add_keys, data=data), create_run(model)
    assert len({run.train().table.retain_test_perplexity.item() for run in runs}) == 1


@given(st.lists(st.tuples(*[st.integers(0, 3)] * 3).filter(any), min_size=2, max_size=5))
def test_padding_moves_right_with_the_labels(row_layouts):
    masks = [np.repeat([0, 1, 0], layout) for layout in row_layouts]
    tokens = [1 + np.arange(len(mask)) for mask in masks]
    x = PackedInputs.from_inputs(
        {"input_ids": stack_rows("", tokens), "attention_mask": stack_rows("", masks)}
    )
    indices = np.arange(len(masks))
    labels = align_token_labels(x, stack_rows("", tokens, -100))[indices]
    moved = {name: column[indices] for name, column in move_padding_right(x).inputs.items()}
    for index, mask in enumerate(masks):
        expected = tokens[index][mask == 1].tolist()
        padding_count = labels.shape[1] - len(expected)
        assert moved["input_ids"][index, : len(expected)].tolist() == expected
        assert moved["attention_mask"][index].tolist() == [1] * len(expected) + [0] * padding_count
        assert labels[index].tolist() == expected + [-100] * padding_count
