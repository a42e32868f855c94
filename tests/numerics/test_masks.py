import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedunlearn.numerics.training import masks

scores = st.lists(st.sampled_from([0, 0, 0.125, 0.25, 0.375, 0.5]), min_size=1, max_size=60)
sixteenths = st.integers(1, 16).map(lambda count: count / 16)


def rank_nonzero_indices(values):
    return sorted((i for i, value in enumerate(values) if value), key=lambda i: (-values[i], i))


def select_indices(values, alpha, by):
    mask = masks.select_top_entries({"w": torch.tensor(values, dtype=torch.float64)}, alpha, by)
    return set(mask["w"].nonzero().flatten().tolist())


def test_information_scores_match_hand_computed_values():
    forget, retain = torch.tensor([1.0, 0, 0, 3, 1e-40]), torch.tensor([1.0, 0, 2, 1, 0])
    actual = masks.compute_information_scores({"w": forget}, {"w": retain})["w"]
    assert actual.tolist() == pytest.approx([0.125, 0, 0, 0.28125, 0.5])


@given(scores, sixteenths)
def test_selection_by_count_matches_stable_sort(values, alpha):
    assert select_indices(values, alpha, "count") == set(
        rank_nonzero_indices(values)[: math.ceil(alpha * len(values))]
    )


@given(scores, sixteenths)
def test_selection_by_mass_stops_once_alpha_is_covered(values, alpha):
    expected = []
    for index in rank_nonzero_indices(values):
        if sum(values[i] for i in expected) < alpha * sum(values):
            expected.append(index)
    assert select_indices(values, alpha, "mass") == set(expected)


def test_rounding_does_not_add_an_entry():
    assert len(select_indices([0.5] * 100, 0.07, "count")) == 7


@given(st.lists(st.integers(1, 5), max_size=4))
def test_packing_and_gathering_round_trip(shape):
    old, new = {"w": torch.randn(shape)}, {"w": torch.randn(shape)}
    mask = {"w": torch.rand(shape) < 0.5}
    packed = masks.pack_mask(mask)
    assert packed["w"].nbytes == math.ceil(math.prod(shape) / 8)
    assert torch.equal(masks.unpack_mask(packed, old)["w"], mask["w"])
    merged = masks.scatter_masked_entries(old, mask, masks.gather_masked_entries(new, mask))
    assert torch.equal(merged["w"], torch.where(mask["w"], new["w"], old["w"]))
