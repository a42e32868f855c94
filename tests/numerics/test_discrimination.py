"""AUROC, log loss and foreground Dice against scikit-learn, and the limits on them."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import f1_score, log_loss, roc_auc_score
from torch import nn

from fedunlearn.core.config.schema import ChecksConfig
from fedunlearn.core.discrimination import AUROC, DiscriminationSums
from fedunlearn.core.metrics import LOG_LOSS, ErrorSums
from fedunlearn.numerics.models.batching import BatchTransform
from fedunlearn.numerics.tasks.classification import Classification
from fedunlearn.numerics.tasks.custom_loss import CustomLoss
from fedunlearn.numerics.tasks.multilabel import Multilabel
from fedunlearn.numerics.tasks.regression import Regression
from fedunlearn.numerics.tasks.row_statistics import compute_row_statistics
from fedunlearn.numerics.tasks.segmentation import Segmentation
from fedunlearn.unlearning.checks.discrimination import (
    check_discrimination,
    check_log_loss,
    detect_collapse,
)

ROW_COUNT, Z = 400, 2.576
ROW_INDICES = np.arange(ROW_COUNT)


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


def compute_statistics(task, outputs, targets):
    """Return the statistics of a model that passes `outputs` through."""
    model = nn.PReLU(init=1.0)
    indices = torch.arange(len(outputs))
    return compute_row_statistics(
        model, BatchTransform.plain(model), task, outputs, targets, indices
    )


def compute_log_loss(statistics):
    table = statistics.compute_log_loss_table()
    return ErrorSums.from_row_metrics(table, table).compute_score(LOG_LOSS)


def test_classification_matches_sklearn_with_ties_and_an_excluded_class(generator):
    labels = torch.randint(3, (ROW_COUNT,), generator=generator)
    logits = (torch.randn(20, 4, generator=generator) + F.one_hot(labels[:20], 4)).repeat(20, 1)
    task = Classification(class_weights=(1, 5, 1, 1), label_smoothing=0.1)
    statistics = compute_statistics(task, logits, labels).exclude_classes([3])
    probabilities = logits[:, :3].double().softmax(1)
    expected = roc_auc_score(labels, probabilities, multi_class="ovr")
    assert statistics.estimate_discrimination(ROW_INDICES).value == pytest.approx(expected)
    assert compute_log_loss(statistics) == pytest.approx(log_loss(labels, probabilities))


def test_multilabel_matches_sklearn_on_observed_labels(generator):
    logits = torch.randn(ROW_COUNT, 2, generator=generator)
    labels = (logits + torch.randn(ROW_COUNT, 2, generator=generator) > 1.5).float()
    expected_loss = log_loss(labels.flatten(), logits.double().sigmoid().flatten())
    actual_loss = compute_log_loss(compute_statistics(Multilabel(), logits, labels))
    assert actual_loss == pytest.approx(expected_loss)
    aurocs = [
        roc_auc_score(labels[:, 0], logits[:, 0]),
        roc_auc_score(labels[99:, 1], logits[99:, 1]),
    ]
    labels[:99, 1] = torch.nan
    estimate = compute_statistics(Multilabel(), logits, labels).estimate_discrimination(ROW_INDICES)
    assert estimate.value == pytest.approx(np.mean(aurocs))


def test_regression_and_custom_losses_rank_the_upper_half_of_the_targets(generator):
    outputs = torch.randn(ROW_COUNT, 2, generator=generator)
    margins = outputs[:, 1] - outputs[:, 0]
    targets = (margins + torch.randn(ROW_COUNT, generator=generator) - 2).relu()
    expected = roc_auc_score(targets > 0, margins)
    for task, task_outputs, task_targets in (
        (Regression(), margins, targets),
        (CustomLoss(nn.MSELoss(reduction="none")), margins[:, None], targets),
        (CustomLoss(nn.CrossEntropyLoss(reduction="none")), outputs, (targets > 0).long()),
    ):
        statistics = compute_statistics(task, task_outputs, task_targets)
        assert statistics.estimate_discrimination(ROW_INDICES).value == pytest.approx(expected)


@pytest.mark.parametrize("channel_count", [1, 2])
def test_foreground_dice_leaves_out_empty_masks(generator, channel_count):
    masks = torch.randint(2, (ROW_COUNT, 4, 4), generator=generator)
    masks[20:] = 0
    logits = torch.randn(ROW_COUNT, channel_count, 4, 4, generator=generator)
    predictions = logits[:, 0] > 0 if channel_count == 1 else logits.argmax(1)
    scores = [f1_score(masks[index].flatten(), predictions[index].flatten()) for index in range(20)]
    statistics = compute_statistics(Segmentation(), logits, masks)
    assert statistics.estimate_discrimination(ROW_INDICES).value == pytest.approx(np.mean(scores))


def test_class_below_the_minimum_id_count_is_not_measured(generator):
    labels = torch.from_numpy(ROW_INDICES < 36).long()
    logits = torch.randn(ROW_COUNT, 2, generator=generator)
    statistics = compute_statistics(Classification(), logits, labels)
    assert statistics.estimate_discrimination(ROW_INDICES // 3, min_id_count=10) is not None
    assert statistics.estimate_discrimination(ROW_INDICES // 4, min_id_count=10) is None


def sum_aurocs(before_signal, after_signal, excused_fraction=0.0):
    """Return the sums of two independently noisy models, on 150 positive rows of 3,000."""
    generator, id_indices = np.random.default_rng(0), np.arange(3000)
    labels = (id_indices < 150).astype(float)[:, None]
    estimates = (
        AUROC.estimate(signal * labels + generator.normal(size=labels.shape), labels, id_indices)
        for signal in (before_signal, after_signal)
    )
    return DiscriminationSums.from_estimates(*estimates, id_indices, np.array([excused_fraction]))


@pytest.mark.parametrize(
    ("before_signal", "after_signal", "excused_fraction", "is_collapse"),
    [
        pytest.param(1.0, 0.0, 0.0, True, id="random predictor"),
        pytest.param(5.0, 0.4, 0.0, False, id="original memorised its rows"),
        pytest.param(0.0, 0.0, 0.0, False, id="original had no skill"),
        pytest.param(1.0, 0.0, 0.8, False, id="class leaves with the request"),
    ],
)
def test_collapse_detection(before_signal, after_signal, excused_fraction, is_collapse):
    sums = sum_aurocs(before_signal, after_signal, excused_fraction)
    assert (detect_collapse(sums, AUROC, Z, 5.0, "training") is not None) == is_collapse


def test_held_out_auroc_decrease_fails_unless_the_class_leaves():
    assert check_discrimination(sum_aurocs(2, 1), AUROC, ChecksConfig(), Z, 0.1).status == "fail"
    sums = sum_aurocs(2, 1, excused_fraction=0.8)
    assert check_discrimination(sums, AUROC, ChecksConfig(), Z, 0.1).status == "pass"


@pytest.mark.parametrize(
    ("before", "after", "excused_fraction", "expected"),
    [
        pytest.param(0.3, 0.69, 0.0, "fail", id="constant predictor"),
        pytest.param(0.02, 0.1, 0.0, "pass", id="less confident on easy data"),
        pytest.param(1.0, 1.4, 0.0, "pass", id="overconfident original"),
        pytest.param(0.3, 0.6, 0.4, "pass", id="class leaves with the request"),
        pytest.param(0.66, 0.7, 0.0, "inconclusive", id="weak original"),
    ],
)
def test_log_loss_limit(before, after, excused_fraction, expected):
    tables = (torch.tensor([[loss, loss, loss, 1.0]] * 100).double() for loss in (before, after))
    check = check_log_loss(
        ErrorSums.from_row_metrics(*tables), 0.69, excused_fraction, ChecksConfig(), Z
    )
    assert check.status == expected
