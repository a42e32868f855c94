"""Small synthetic data sets for each task, and models as users write them."""

import numpy as np
import torch
from torch import nn

CLIENT_NAMES = ("a", "b", "c")
VOCABULARY_SIZE = 20


def make_features(seed, row_count=120, width=6):
    return np.random.default_rng(seed).normal(size=(row_count, width)).astype("float32")


def make_regression_data(seed, row_count=120):
    """Return features, and a linear target with a large mean and scale."""
    x = make_features(seed, row_count)
    return x, 3e5 + 5e4 * (x[:, 0] - x[:, 1])


def make_multilabel_data(seed, row_count=120):
    x = make_features(seed, row_count)
    return x, x[:, :3] > 0


def make_segmentation_data(seed, row_count=60):
    """Return images and masks with a bright square of class 1, and a dark one of class 2."""
    generator, masks = np.random.default_rng(seed), np.zeros((row_count, 9, 10), np.uint8)
    for mask in masks:
        for label in (1, 2):
            top, left = generator.integers(6, size=2)
            mask[top : top + 4, left : left + 4] = label
    images = np.array([0, 1, -1])[masks] + generator.normal(0, 0.2, masks.shape)
    return images[:, None].astype("float32"), masks


def make_token_items(seed, row_count=60):
    """Return items of different lengths, in which each token is the previous one plus one."""
    generator = np.random.default_rng(seed)
    starts = generator.integers(VOCABULARY_SIZE, size=row_count)
    lengths = generator.integers(3, 11, size=row_count)
    return [
        {"input_ids": ((start + np.arange(length)) % VOCABULARY_SIZE).tolist(), "id": f"r{index}"}
        for index, (start, length) in enumerate(zip(starts, lengths, strict=True))
    ]


def make_federation(make_data, **options):
    """Return the `clients` and `test` arguments of a Run, from `make_data(seed, **options)`."""
    clients = {name: make_data(seed, **options) for seed, name in enumerate(CLIENT_NAMES)}
    return {"clients": clients, "test": make_data(9, **options)}


def compute_pinball_loss(outputs, targets, quantile=0.5):
    residuals = targets - outputs
    return torch.maximum(quantile * residuals, (quantile - 1) * residuals)


def make_gpt2(**options):
    from transformers import GPT2Config, GPT2LMHeadModel

    options = {"n_positions": 10, "n_embd": 16, "n_layer": 1, "n_head": 2} | options
    config = GPT2Config(vocab_size=VOCABULARY_SIZE, bos_token_id=0, eos_token_id=0, **options)
    return GPT2LMHeadModel(config)


class Bigram(nn.Module):
    """A language model that takes no attention mask."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(VOCABULARY_SIZE, 12)
        self.head = nn.Linear(12, VOCABULARY_SIZE)

    def forward(self, input_ids):
        return self.head(self.table(input_ids))
