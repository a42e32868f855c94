from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data

from fedunlearn.core.config.schema import DataConfig
from fedunlearn.core.errors import InputError
from fedunlearn.data.sources import read_data_source
from fedunlearn.runtime.app.items import read_app_rows
from fedunlearn.runtime.app.train_step import wrap_train_step

DATASET = data.TensorDataset(torch.arange(8.0)[:, None], torch.arange(8) % 2)


class ReversedSampler(data.SequentialSampler):
    def __iter__(self):
        return iter([7, 6])


def make_sampler_at_epoch_one():
    sampler = data.DistributedSampler(DATASET, 2, 0)
    sampler.set_epoch(1)
    return sampler


@pytest.mark.parametrize(
    ("settings", "expected_indices", "expected_weights"),
    [
        ({"shuffle": True}, list(range(8)), None),
        ({"sampler": data.SubsetRandomSampler(torch.tensor([5, 2]))}, [2, 5], None),
        ({"sampler": data.RandomSampler(range(3))}, [0, 1, 2], None),
        ({"sampler": data.DistributedSampler(DATASET, 2, 1, shuffle=False)}, [1, 3, 5, 7], None),
        ({"sampler": [4, 1, 4, 4]}, [1, 4], [0.5, 1.5]),
        ({"batch_sampler": [[6, 0], [3]]}, [0, 3, 6], None),
        ({"batch_sampler": data.BatchSampler(range(2, 4), 2, False)}, [2, 3], None),
        ({"sampler": data.WeightedRandomSampler([1, 0, 3] + [0] * 5, 8)}, [0, 2], [0.5, 1.5]),
        ({"sampler": data.WeightedRandomSampler([1, 3], 2, replacement=False)}, [0, 1], None),
    ],
)
def test_sampler_selects_and_weights_the_samples(settings, expected_indices, expected_weights):
    dataset = read_data_source(data.DataLoader(DATASET, **settings), DataConfig(), "")
    assert dataset.x[:, 0].tolist() == expected_indices
    assert np.array_equal(dataset.sampling_weights, expected_weights)


@pytest.mark.parametrize(
    "sampler",
    [
        ReversedSampler(DATASET),
        make_sampler_at_epoch_one(),
        data.WeightedRandomSampler([1, 2, 3], 2, replacement=False),
        [8],
        [-1],
        [],
    ],
)
def test_unsupported_samplers_are_rejected(sampler):
    with pytest.raises(InputError, match="sampler"):
        read_data_source(data.DataLoader(DATASET, sampler=sampler), DataConfig(), "")


def test_custom_train_step_draws_the_retained_samples_by_weight():
    draw_counts, sampler = Counter(), data.WeightedRandomSampler([0, 0, 0, 0, 1, 9, 5, 0], 8)

    def train(model, loader, lr):
        assert loader.batch_size == 2
        draw_counts.update(value for x, _ in loader for value in x[:, 0].tolist())

    training = data.DataLoader(DATASET, batch_sampler=data.BatchSampler(sampler, 2, False))
    loaders = training, data.DataLoader(DATASET, sampler=[0])
    dataset = read_app_rows(loaders, DataConfig(), 2**20).dataset
    assert dataset.x[:, 0].tolist() == [4, 5, 6, 0] and dataset.holdout.tolist() == [0, 0, 0, 1]
    assert dataset.sampling_weights.tolist() == [0.2, 1.8, 1, 1]
    torch.manual_seed(0)
    for _ in range(200):
        wrap_train_step(training, train, [1], None)(nn.Identity(), [0, 1], 0.1, None)
    assert draw_counts.keys() == {4, 5} and draw_counts[5] == pytest.approx(360, abs=20)
