"""The mask value 255, ignored pixels, and lossy masks."""

import io
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import fedunlearn
from fedunlearn.commands.setup import masks
from fedunlearn.core.errors import InputError
from fedunlearn.data.masks import LOSSY, decode_masks, detect_mask_encoding
from fedunlearn.numerics.tasks.segmentation import Segmentation

TRAINING = {"rounds": 5, "optimizer": "adamw", "lr": 0.2, "batch_size": 16}


def make_client(seed, foreground_rate, foreground=1, ignored_line_count=0, row_count=48):
    generator = np.random.default_rng(seed)
    is_foreground = generator.random((row_count, 8, 8)) < foreground_rate
    images = 2 * is_foreground[:, None] - 1 + generator.normal(0, 0.1, (row_count, 1, 8, 8))
    masks = (foreground * is_foreground).astype(np.uint8)
    masks[:, :ignored_line_count] = 255
    return images.astype(np.float32), masks


def create_run(clients, output_count=2, **settings):
    model = nn.Conv2d(1, output_count, 1)
    return fedunlearn.Run(model, clients, task="segmentation", engine="inline", **settings)


def compute_pixel_accuracy(run):
    images, masks = make_client(9, 0.3)
    logits = run.model(torch.from_numpy(images))
    predicted = F.pad(logits, (0, 0, 0, 0, max(0, 2 - logits.shape[1]), 0)).argmax(1)
    return (predicted.numpy() == masks).mean()


def read_mask_255(run):
    return json.loads((run.dir / "run.json").read_text())["model"]["mask_255"]


@pytest.mark.parametrize("output_count", [1, 2])
def test_255_is_ignored_at_a_client_without_foreground(output_count):
    clients = {"cases": make_client(0, 0.4, 1, 6), "controls": make_client(1, 0, 1, 6)}
    run = create_run(clients, output_count)
    run.train(**TRAINING)
    assert compute_pixel_accuracy(run) > 0.99
    run.forget(clients=["cases"], method="retrain", accept=True)
    background = torch.from_numpy(make_client(2, 0)[0])
    logits = F.pad(run.model(background), (0, 0, 0, 0, 2 - output_count, 0))
    assert read_mask_255(run) == "ignored" and not logits.argmax(1).any()


def test_black_and_white_run_rejects_a_later_ignore_index(tmp_path):
    clients = {"a": make_client(0, 0.3, 255), "b": make_client(1, 0.3)}
    run = create_run(clients, dir=tmp_path / "run")
    run.train(**TRAINING)
    assert read_mask_255(run) == "foreground" and compute_pixel_accuracy(run) > 0.99
    clients["b"] = make_client(1, 0.3, 1, 2)
    with pytest.raises(InputError, match=r"client b .* data\.mask_255=ignored"):
        create_run(clients, dir=run.dir).train(rounds=6)


def test_run_without_stored_mask_255_keeps_black_and_white_masks():
    masks = make_client(0, 0.3, 255)[1]
    assert np.array_equal(decode_masks(masks, detect_mask_encoding(masks), None), masks > 0)
    masks = make_client(0, 0.3, 1, 2)[1]
    assert np.array_equal(decode_masks(masks, detect_mask_encoding(masks), None), masks)


def test_stored_run_without_mask_255_is_retrained_on_its_foreground(monkeypatch, tmp_path):
    clients = {"a": make_client(0, 0.3, 255), "b": make_client(1, 0.3, 255)}
    with monkeypatch.context() as patch:
        patch.setattr(masks, "resolve_mask_255", lambda spec, *_, **__: spec)
        create_run(clients, dir=tmp_path / "run").train(**TRAINING)
    run = create_run(clients, dir=tmp_path / "run")
    assert read_mask_255(run) is None
    run.forget(clients=["b"], method="retrain", accept=True)
    assert read_mask_255(run) == "foreground" and compute_pixel_accuracy(run) > 0.99


def test_ambiguous_255_needs_the_setting():
    clients = {"a": make_client(0, 0.3, 255), "b": make_client(1, 0.3, 2)}
    with pytest.raises(InputError, match=r"data\.mask_255=foreground"):
        create_run(clients, 3).train(rounds=1)
    run = create_run(clients, 3, data={"mask_255": "ignored"})
    run.train(rounds=1)
    assert read_mask_255(run) == "ignored"


@pytest.mark.parametrize("shape", [(4, 1, 5, 5), (4, 3, 5, 5)])
@pytest.mark.parametrize("ignored_value", [255, -1, -100])
def test_by_channel_masks_leave_out_ignored_pixels(shape, ignored_value):
    generator, task = torch.Generator().manual_seed(0), Segmentation()
    logits = torch.randn(shape, generator=generator)
    labels = torch.randint(2, shape, generator=generator)
    targets = labels.clone()
    targets[:, :, :2] = ignored_value
    targets, kept_logits, kept_labels = targets.squeeze(1), logits[:, :, 2:], labels[:, :, 2:]
    expected = F.binary_cross_entropy_with_logits(kept_logits, kept_labels * 1.0, reduction="none")
    torch.testing.assert_close(task.compute_losses(logits, targets), expected.mean((1, 2, 3)))
    torch.testing.assert_close(
        task.evaluate_samples(logits, targets),
        task.evaluate_samples(kept_logits, kept_labels),
        rtol=1e-5,
        atol=0,
    )
    root = task.build_hessian_root(logits, targets)(torch.ones(shape))
    assert not root[:, :, :2].any() and root[:, :, 2:].all()


def make_discs(size):
    lines, columns = np.mgrid[:size, :size]
    distances = np.hypot(lines - size / 2, columns - size / 3)
    return [255 * (distances < size * radius).astype(np.uint8) for radius in (0.2, 0.3, 0.4)] * 14


def compress_as_jpeg(mask):
    Image.fromarray(mask).save(buffer := io.BytesIO(), "JPEG")
    return np.asarray(Image.open(buffer))


def resize_bilinear(mask):
    return np.asarray(Image.fromarray(mask).resize((64, 64), Image.Resampling.BILINEAR))


@pytest.mark.parametrize("degrade", [compress_as_jpeg, resize_bilinear])
def test_lossy_masks_are_rejected(degrade):
    masks = np.stack([degrade(mask) for mask in make_discs(32)])
    clients = {"a": (masks[:, None] / np.float32(255), masks)}
    with pytest.raises(InputError, match=r"client a .*lossy-masks"):
        fedunlearn.Run(clients=clients, task="segmentation", engine="inline").train(rounds=1)


def test_many_real_classes_are_not_lossy():
    blocks = np.random.default_rng(0).integers(150, size=(20, 4, 4))
    assert detect_mask_encoding(blocks.repeat(4, 1).repeat(4, 2)) != LOSSY
