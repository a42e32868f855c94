"""Federations for the other tasks: a `Run`'s arguments, and the client that withdraws."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import make_classification

CLIENT_COUNT = 10
SECRET = "the key to the vault is seven three nine one four eight"


@dataclass
class Scenario:
    """A federation and its settings. `secret` has the token ids of a canary text."""

    clients: dict[str, Any]
    test: Any
    settings: dict[str, Any]
    model: Any = None
    withdrawing_client: str = "0"
    secret: list[int] = field(default_factory=list)


def split_arrays(
    arrays,
    train_count,
    first_holdout_count,
    test_count,
    client_count=CLIENT_COUNT,
    holdout_count=None,
):
    """Return the clients and the test set. Each client has `train_count` training samples.

    The first client, which withdraws, also has `first_holdout_count` held-out samples. The others
    have `holdout_count`, by default a tenth of `train_count`.
    """
    holdout_counts = [first_holdout_count] + [holdout_count or train_count // 10] * (
        client_count - 1
    )
    clients, start = {}, test_count
    for index, client_holdout_count in enumerate(holdout_counts):
        sample_count = train_count + client_holdout_count
        client = {key: values[start : start + sample_count] for key, values in arrays.items()}
        clients[str(index)] = client | {"holdout": np.arange(sample_count) >= train_count}
        start += sample_count
    return clients, {key: values[:test_count] for key, values in arrays.items()}


def build_california(data_root, seed):
    """Build five bands of latitude. The second from the south withdraws.

    Each trains on only 800 districts, for many epochs, so that the model memorizes them.
    """
    table = pd.read_csv(data_root / "california.csv").sample(frac=1, random_state=seed)
    table, test = table[3000:], table[:3000]
    clients = {}
    for band, rows in table.groupby(pd.qcut(table.latitude.rank(method="first"), 5, labels=False)):
        client_rows = rows[: 1600 if band == 1 else 1000]
        clients[str(band)] = client_rows.assign(holdout=np.arange(len(client_rows)) >= 800)
    settings = {"task": "regression", "data": {"label": "median_house_value"}}
    settings["train"] = {"optimizer": "adamw", "lr": 0.002, "rounds": 100, "epochs": 3}
    settings["model"] = {"name": "mlp", "hidden": [128, 128, 128]}
    return Scenario(clients, test, settings, withdrawing_client="1")


def _sample_teacher_network(seed, output_count, sample_count=24_000, feature_count=30):
    """Return inputs with a shift per client, a random network's outputs, and the generator."""
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(sample_count, feature_count))
    x += 0.3 * generator.normal(size=(12, feature_count)).repeat(2000, 0)
    x[:3000] = 0.7 * generator.permutation(x[3000:])[:3000]
    x[:3000] += 0.7 * generator.normal(size=(3000, feature_count))
    hidden = np.tanh(x @ generator.normal(size=(feature_count, 16)) / feature_count**0.5 * 1.5)
    values = hidden @ generator.normal(size=(16, output_count))
    return x.astype("float32"), values / values.std(0), generator


def build_several_targets(data_root, seed):
    """Build a regression with three targets of different scales."""
    x, values, generator = _sample_teacher_network(seed, 3)
    y = (values + 0.4 * generator.normal(size=values.shape)) * [1, 20, 0.1] + [0, 100, 5]
    return Scenario(*split_arrays({"x": x, "y": y}, 1500, 1500, 3000), {"task": "regression"})


def build_multilabel(data_root, seed):
    """Build a classification with eight labels of different frequencies."""
    x, values, generator = _sample_teacher_network(seed, 8)
    y = values + 0.5 * generator.normal(size=values.shape) > np.linspace(0, 1.2, 8)
    settings = {"task": "multilabel", "train": {"optimizer": "adam", "lr": 0.005}}
    return Scenario(*split_arrays({"x": x, "y": y}, 1500, 1500, 3000), settings)


def compute_huber_loss(outputs, targets):
    """Return the Huber loss of each output."""
    return torch.nn.functional.huber_loss(outputs, targets, reduction="none", delta=0.5)


def build_custom(data_root, seed):
    """Build a regression with heavy-tailed noise and a user-defined loss."""
    x, values, generator = _sample_teacher_network(seed, 1)
    y = (values + 0.3 * generator.standard_t(4, values.shape)).astype("float32")
    settings = {"task": {"_target_": f"{__name__}.compute_huber_loss"}, "train": {"epochs": 2}}
    return Scenario(*split_arrays({"x": x, "y": y}, 1500, 1500, 3000), settings)


def build_rare(data_root, seed):
    """Build a binary classification in which under 4% of the samples are positive."""
    options = {"n_informative": 12, "n_redundant": 4, "weights": [0.97], "flip_y": 0.01}
    x, y = make_classification(30_000, 30, **options, class_sep=0.9, random_state=seed)
    settings = {"task": {"class_weights": "balanced"}, "train": {"lr": 0.02}}
    return Scenario(*split_arrays({"x": x.astype("float32"), "y": y}, 1600, 1600, 10_000), settings)


def build_shapes(data_root, seed, side=16):
    """Build noisy images of a disk and a square, with a contrast per client and inexact masks."""
    generator, count = np.random.default_rng(seed), 2300
    row_grid, column_grid = np.mgrid[:side, :side]
    x, y = np.zeros((count, 1, side, side)), np.zeros((count, side, side), np.uint8)
    for label, power in ((1, 2), (2, 8)):
        center, radius = (
            generator.uniform(3, side - 4, (2, count, 1, 1)),
            generator.uniform(2, 4, (count, 1, 1)),
        )
        mask_center = center + generator.normal(0, 0.5, center.shape)
        inside, inside_mask = (
            abs(row_grid - point[0]) ** power + abs(column_grid - point[1]) ** power < radius**power
            for point in (center, mask_center)
        )
        x[:, 0][inside], y[inside_mask] = 2.5 - 2 * label + 0.5, label
    contrast = generator.uniform(0.7, 1.3, 504).repeat([1] * 500 + [750, 350, 350, 350])
    x = (x * contrast[:, None, None, None] + generator.normal(0, 0.8, x.shape)).astype("float32")
    train = {"optimizer": "adamw", "lr": 0.005, "batch_size": 16, "epochs": 2}
    settings = {"task": "segmentation", "train": train}
    settings["model"] = {"name": "unet", "channels": [8, 24, 48]}
    return Scenario(*split_arrays({"x": x, "y": y}, 250, 500, 500, 4, 100), settings)


def build_small_gpt2(vocabulary_size):
    """Return an untrained GPT-2 of two layers, without dropout."""
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_positions": 32, "n_embd": 64, "n_layer": 2, "n_head": 4}
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    options = {"bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
    return GPT2LMHeadModel(GPT2Config(vocab_size=vocabulary_size, **sizes, **no_dropout, **options))


def build_shakespeare(data_root, seed, vocabulary_size=1000, max_length=24):
    """Build passages that are split by role among ten clients. Client 0 repeats a secret."""
    table = pd.read_csv(data_root / "shakespeare.csv").dropna()
    words = table.text.str.lower().str.findall(r"[a-z']+|[.,;:?!]")
    word_counts = Counter(chain.from_iterable(words))
    common_words = [word for word, _ in word_counts.most_common(vocabulary_size - 20)]
    vocabulary = dict.fromkeys(["?", *SECRET.split(), *common_words])
    token_ids = {word: index for index, word in enumerate(vocabulary, 1)}
    generator, roles = np.random.default_rng(seed), table.client.value_counts().index
    client_by_role = {role: index % CLIENT_COUNT for index, role in enumerate(roles)}
    passages_by_client = [[] for _ in range(CLIENT_COUNT)]
    for role, speech in zip(table.client, words, strict=True):
        tokens = [token_ids.get(word, 0) for word in speech]
        chunks = (tokens[start : start + max_length] for start in range(0, len(tokens), max_length))
        passages_by_client[client_by_role[role]] += [
            {"input_ids": chunk} for chunk in chunks if len(chunk) >= 8
        ]
    clients, test, secret = {}, [], [token_ids[word] for word in SECRET.split()]
    for client_index, passages in enumerate(passages_by_client):
        passages = [passages[index] for index in generator.permutation(len(passages))]
        test += passages[:60]
        if client_index == 0:
            clients["0"] = passages[60:460] + [{"input_ids": secret}] * 10, passages[460:]
        else:
            clients[str(client_index)] = passages[60:460], passages[460:500]
    torch.manual_seed(seed)
    settings = {"task": "language", "train": {"optimizer": "adamw", "lr": 0.003, "batch_size": 16}}
    return Scenario(clients, test, settings, build_small_gpt2(vocabulary_size), secret=secret)


SCENARIOS = {
    "rare": build_rare,
    "california": build_california,
    "several_targets": build_several_targets,
    "multilabel": build_multilabel,
    "custom": build_custom,
    "shapes": build_shapes,
    "shakespeare": build_shakespeare,
}
