import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedunlearn.core.config.schema import TrainConfig
from fedunlearn.federation.server.training import build_local_config
from fedunlearn.numerics.models import architectures
from fedunlearn.numerics.models.batching import compute_outputs, move_model_to_device
from fedunlearn.numerics.training import local
from fedunlearn.numerics.training.augmentation import augment_images

CPU = torch.device("cpu")


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_train_epochs_matches_plain_pytorch_loop(momentum):
    model, x, y = (
        architectures.cnn_bn((3, 8, 8), 4),
        torch.randn(20, 3, 8, 8),
        torch.randint(4, (20,)),
    )
    reference = copy.deepcopy(model)
    local_config = build_local_config(TrainConfig(epochs=3, momentum=momentum, weight_decay=0.01))
    local.train_epochs(
        model, move_model_to_device(model, x, CPU), x, y, torch.arange(20), local_config
    )
    optimizer = torch.optim.SGD(reference.parameters(), 0.05, momentum, weight_decay=0.01)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(reference(x), y).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=1e-4, rtol=1e-3)


@given(st.integers(2, 200), st.integers(2, 70))
def test_epoch_covers_each_sample_once_without_singleton_batches(count, size):
    batches = list(local.iterate_shuffled_batches(torch.arange(count), size))
    assert sorted(torch.cat(batches).tolist()) == list(range(count))
    assert all(2 <= len(batch) <= max(size, 3) for batch in batches)


def test_fractional_epochs():
    assert len(torch.cat(list(local.iterate_shuffled_batches(torch.arange(40), 10, 1.5)))) == 60


def test_each_augmented_image_is_a_shifted_or_mirrored_copy():
    images = torch.rand(200, 2, 4, 5)
    padded, crop_indices = F.pad(images, [1] * 4), set()
    for source, augmented in zip(padded, augment_images(images, 1, flip=True), strict=True):
        crops = [source[:, i : i + 4, j : j + 5] for i in range(3) for j in range(3)]
        crop_indices.add(
            [torch.equal(augmented, c) for c in crops + [c.flip(2) for c in crops]].index(True)
        )
    assert len(crop_indices) == 18


def test_recomputed_norm_statistics_ignore_previous_values():
    model, x = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(3)), torch.randn(600, 3) * 2 + 1
    model[1].running_mean.fill_(1e6)
    local.recompute_batch_norm_statistics(
        model, move_model_to_device(model, x, CPU), x, torch.arange(300), 50
    )
    torch.testing.assert_close(model[1].running_mean, x[:300].mean(0))
    torch.testing.assert_close(model[1].running_var, x[:300].var(0), rtol=0.05, atol=0)
    assert model[1].momentum == 0.1


def test_learning_rate_schedules():
    config = TrainConfig(rounds=4, lr=1.0, schedule="cosine", decay=0.5)
    assert [build_local_config(config, n).lr for n in (1, 3)] == pytest.approx([1, 0.5])
    assert build_local_config(replace(config, schedule="exponential"), 3).lr == 0.25


@pytest.mark.parametrize("shape", [(1, 8, 8), (1, 28, 28), (3, 32, 32)])
@pytest.mark.parametrize("name", sorted(architectures.BUILT_IN.keys() - {"swin_t"}))
def test_channels_last_layout_gives_same_logits(name, shape):
    model, x = architectures.BUILT_IN[name](shape, 7).eval(), torch.randn(3, *shape)
    expected = model(x).detach()
    assert expected.shape == (3, 7, *shape[1:] * (name == "unet"))
    torch.testing.assert_close(
        compute_outputs(model, move_model_to_device(model, x, CPU), x), expected
    )


@given(st.integers(1, 12), st.sampled_from([1e-9, 0.3, 1, 2]), st.integers(0, 30), st.booleans())
def test_min_sample_count_adds_distinct_samples_only_if_needed(
    size, epochs, min_sample_count, is_skewed
):
    sample_indices, weights = (
        torch.arange(10, 40),
        (torch.arange(40) > 36).float() if is_skewed else None,
    )

    def draw_batches(min_count):
        torch.manual_seed(0)
        batches = local.iterate_shuffled_batches(
            sample_indices, size, epochs, sampling_weights=weights, min_sample_count=min_count
        )
        return [batch.tolist() for batch in batches], torch.rand(1)

    unconstrained, constrained = draw_batches(0), draw_batches(min_sample_count)
    assert len(set().union(*constrained[0])) >= min_sample_count and set().union(
        *constrained[0]
    ) <= set(range(10, 40))
    assert min(map(len, constrained[0])) >= min(size, 2)
    assert (constrained == unconstrained) == (
        len(set().union(*unconstrained[0])) >= min_sample_count
    )


def test_samples_are_drawn_in_proportion_to_weights():
    x, y, recorded_inputs = torch.arange(1000.0)[:, None], torch.zeros(1000).long(), []
    model, weights = nn.Linear(1, 2), torch.where(torch.arange(1000) < 900, 1.0, 4.0)
    model.register_forward_pre_hook(lambda _, inputs: recorded_inputs.append(inputs[0]))
    local_config = build_local_config(TrainConfig(epochs=10, lr=1e-9))
    local.train_epochs(
        model,
        move_model_to_device(model, x, CPU),
        x,
        y,
        torch.arange(500, 1000),
        local_config,
        weights,
    )
    drawn = torch.cat(recorded_inputs)
    assert len(drawn) == 5000 and drawn.min() >= 500
    assert float((drawn >= 900).float().mean()) == pytest.approx(0.5, abs=0.03)
