"""The fast paths of sums, hashes and readers, each against a plain reference."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score

from fedunlearn.core.config.schema import DataConfig
from fedunlearn.core.discrimination import estimate_auroc
from fedunlearn.core.errors import InputError
from fedunlearn.core.intervals import PairSums, count_ids, sum_by_id
from fedunlearn.data.builtin import load_pixels
from fedunlearn.data.cells import CellConverter
from fedunlearn.federation.client.fingerprints import combine_hashes, disambiguate_duplicates
from fedunlearn.numerics.convex import sums
from fedunlearn.numerics.tasks.derivatives import differentiate_row_losses

ROW_LOSSES = {
    "softmax": lambda outputs: outputs.logsumexp(1) - outputs[:, 0],
    "independent": lambda outputs: torch.nn.functional.softplus(outputs).sum(1),
    "general": lambda outputs: (outputs.square().sum(1) + outputs[:, 0] * outputs[:, -1]).cos(),
}


class RowLossTask:
    def __init__(self, compute_losses):
        self.compute_losses = compute_losses

    def compute_derivatives(self, outputs, targets, row_weights):
        return differentiate_row_losses(self.compute_losses, outputs, row_weights)


@pytest.mark.parametrize("output_count", [1, 3])
@pytest.mark.parametrize("loss_name", ROW_LOSSES)
def test_blocked_hessian_equals_autograd(loss_name, output_count, monkeypatch):
    monkeypatch.setattr(sums, "BLOCK_ROW_COUNT", 16)
    monkeypatch.setattr(sums, "PANEL_WIDTH", 3)
    features, parameters = torch.randn(40, 7).double(), torch.randn(output_count, 7).double()
    row_weights, scale = torch.rand(40).double(), torch.full((output_count,), 0.5).double()
    batch = sums.FeatureBatch(features, torch.zeros(40), row_weights, scale, 0 * scale)
    task = RowLossTask(ROW_LOSSES[loss_name])
    packed = sums.compute_sums(task, batch, {sums.PARAMETERS: parameters})[sums.HESSIAN]
    expected = torch.autograd.functional.hessian(
        lambda flat: task.compute_losses(features @ flat.view(-1, 7).T * scale) @ row_weights,
        parameters.flatten(),
    )
    torch.testing.assert_close(
        sums.unpack_symmetric(packed, len(expected)), expected, atol=1e-12, rtol=1e-12
    )


@pytest.mark.parametrize("stride", [1, 3, 2**55])
def test_sums_by_id_accept_dense_indices_and_hashes(stride):
    generator = np.random.default_rng(0)
    ids, values = generator.integers(40, size=60) * stride, generator.integers(-1, 2, 60)
    assert count_ids(ids) == len(set(ids)) and count_ids(ids[:0]) == 0
    assert sum_by_id(values, ids).tolist() == [values[ids == i].sum() for i in sorted(set(ids))]
    is_pair = (ids[:, None] == ids) & ~np.eye(60, dtype=bool)
    expected = PairSums(is_pair.sum(), is_pair.sum(1) @ values, values @ is_pair @ values)
    assert PairSums.from_rows(values, ids) == expected


def test_auroc_counts_ties_as_half():
    generator = np.random.default_rng(0)
    scores, is_positive = generator.integers(5, size=200) / 4, generator.random(200) < 0.3
    estimate = estimate_auroc(scores, is_positive, np.arange(200))
    assert estimate.value == pytest.approx(roc_auc_score(is_positive, scores))


@pytest.mark.parametrize("key_count", [1, 30, 2**62])
def test_duplicate_keys_are_numbered_in_order_of_appearance(key_count):
    keys = np.random.default_rng(0).integers(key_count, size=100).astype(np.uint64)
    counts, occurrences = Counter(), []
    for key in keys:
        occurrences.append(counts[key])
        counts[key] += 1
    expected = combine_hashes(keys, np.array(occurrences))
    np.testing.assert_array_equal(disambiguate_duplicates(keys), expected)


def test_later_batches_of_numbers_are_cleaned_and_validated():
    converter = CellConverter("table", ["dose"], (), ",")
    for cells, expected in [
        (["1", "2"], [1, 2]),
        (["3", "1e2"], [3, 100]),
        (["0.5", "nan"], [0.5, np.nan]),
        ([" 4 ", "n/a"], [4, np.nan]),
        (["−1", "2,5"], [-1, 2.5]),
    ]:
        np.testing.assert_array_equal(converter.convert_batch("dose", pa.array(cells), 0), expected)
    with pytest.raises(InputError) as error:
        converter.validate_separators()
    assert error.value.code == "mixed-decimal-separators"


def test_digits_equal_those_of_scikit_learn():
    digits, (_, (x, y)) = load_digits(), load_pixels(DataConfig(name="digits"))
    np.testing.assert_array_equal(x[..., 0], digits.images[::5])
    np.testing.assert_array_equal(y, digits.target[::5])
