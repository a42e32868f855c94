"""The audit of row sets, the secret weights, and minimums that count distinct ids."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedunlearn.core.errors import InputError
from fedunlearn.data.client_dataset import ClientDataset
from fedunlearn.federation.client import handlers, resampling
from fedunlearn.federation.client.differencing import RowSetAudit, Scope
from fedunlearn.federation.client.evaluation_groups import select_evaluation_groups
from fedunlearn.federation.client.metadata import collect_client_metadata
from fedunlearn.federation.server.participants import Participants
from fedunlearn.messages import Evaluate, MetadataQuery, Update
from fedunlearn.storage.client_state import write_arrays
from tests.client.sites import FEATURE_COUNT, answer_with_minimum, build_site, make_train_query

KEYS = np.arange(120, dtype=np.uint64)


def make_site(state_directory, id_count, rows_per_id=1, forget=(), holdout_id_count=0):
    """Build a client whose last `holdout_id_count` ids are held out, and that forgets `forget`."""
    ids = np.repeat(np.arange(id_count), rows_per_id)
    x = np.random.default_rng(0).random((len(ids), FEATURE_COUNT), np.float32)
    dataset = ClientDataset(
        x, np.arange(len(ids)) % 2, ids.astype(str), ids >= id_count - holdout_id_count
    )
    return build_site(dataset, state_directory, forget)


@pytest.mark.integration
@given(st.integers(1, 3), st.lists(st.tuples(st.integers(0, 60), st.integers(0, 60)), max_size=8))
def test_span_of_exact_sets_has_no_vector_below_minimum(tmp_path_factory, rows_per_id, ranges):
    """Rows that no exact set separates are the smallest support of any linear combination."""
    path, id_keys = tmp_path_factory.mktemp("state") / "answers", KEYS // np.uint64(rows_per_id)
    exact_masks = []
    for start, length in [(0, 0), *ranges]:
        mask = (start > KEYS) | (start + length <= KEYS)
        spread = RowSetAudit(path, KEYS, id_keys).register_set(mask, Scope.SUMS, 10)
        assert RowSetAudit(path, KEYS, id_keys).register_set(mask, Scope.SUMS, 10) == spread
        if spread:
            assert spread == 0.5 or spread**2 * len(set(id_keys[mask])) == pytest.approx(10)
        else:
            exact_masks.append(mask)
    cells = np.unique(np.transpose(exact_masks), axis=0, return_inverse=True)[1]
    assert all(len(set(id_keys[cells == cell])) >= 10 for cell in set(cells))


def test_three_sets_that_differ_pairwise_by_minimum_are_not_all_exact(tmp_path):
    audit = RowSetAudit(tmp_path / "answers", KEYS, KEYS)
    masks = KEYS >= 0, KEYS < 60, KEYS > 60  # the first minus the others is row 60
    assert [audit.register_set(mask, Scope.SUMS, 10) > 0 for mask in masks] == [False, False, True]


def test_sets_stored_by_release_0_3_are_audited(tmp_path):
    write_arrays(tmp_path / "answers", {"keys": KEYS, "sets": np.packbits([KEYS < 100], axis=1)})
    audit = RowSetAudit(tmp_path / "answers", KEYS, KEYS)
    assert audit.register_set(KEYS < 99, Scope.SUMS, 10) > 0
    assert audit.register_set(KEYS < 100, Scope.SUMS, 10) == 0


def test_real_client_has_distinct_persistent_secret(tmp_path):
    first, reopened, other = (RowSetAudit(tmp_path / name, KEYS, KEYS) for name in "aab")
    assert first.derive_key(KEYS < 9) == reopened.derive_key(KEYS < 9) != other.derive_key(KEYS < 9)


def test_mean_of_multiplicities_converges_to_secret_weights():
    draws = np.array([resampling.draw_multiplicities(KEYS, 7, 0.25, key) for key in range(400)])
    assert (draws.sum(1) == len(KEYS)).all() and draws.any(0).all()
    np.testing.assert_allclose(draws.mean(0), resampling.draw_weights(KEYS, 7, 0.25), atol=0.1)


@pytest.mark.integration
@given(st.integers(33, 90), st.integers(1, 3), st.booleans())
def test_resampled_rows_meet_minimum_and_differ_from_exact_set(
    tmp_path_factory, id_count, rows_per_id, keep_all
):
    directory = tmp_path_factory.mktemp("state")
    before, after = (make_site(directory, id_count, rows_per_id, forget) for forget in ([], [0]))
    assert torch.equal(before.resample_indices(before.retained, 1), before.retained)
    indices = after.resample_indices(after.retained, 1, keep_all=keep_all).numpy()
    multiplicities = np.bincount(indices, minlength=len(after.dataset)).reshape(id_count, -1)
    assert (multiplicities == multiplicities[:, :1]).all() and not multiplicities[0].any()
    assert np.count_nonzero(multiplicities[:, 0]) >= (id_count - 1 if keep_all else 32)
    assert np.count_nonzero(multiplicities[1:, 0] != 1) >= 16


def test_large_request_keeps_sums_exact(tmp_path):
    for forget in ([], range(32)):
        site = make_site(tmp_path, 100, forget=forget)
        assert np.array_equal(
            site.protection.get_row_weights(site.partition.retained_mask),
            site.partition.retained_mask,
        )


def test_id_with_many_rows_is_padded_with_other_ids(tmp_path):
    site = make_site(tmp_path, 70, rows_per_id=40, forget=[0])
    forget, retained = (set(site.dataset.ids[part.numpy()]) for part in site.padded_split())
    assert len(forget) == 32 and len(retained) == 38 and "0" in forget


def test_client_with_many_rows_of_few_ids_does_not_train(tmp_path):
    site = make_site(tmp_path, 3, rows_per_id=40)
    metadata = collect_client_metadata(site, MetadataQuery())
    participants = Participants(north=metadata)
    assert participants.training_clients == participants.eligible_clients == []
    assert metadata.retained_by_class == []
    with pytest.raises(InputError, match="below-min-ids"):
        handlers.handle_train(site, make_train_query())


def test_min_sample_count_rejects_gradient_of_one_id(tmp_path):
    def train_on_one_id(site, query):
        model = site.load(query.weights)
        site.compute_loss(model, site.retained[:40]).backward()
        return Update(values={name: tensor.grad for name, tensor in model.named_parameters()})

    with pytest.raises(InputError, match="below-min-ids"):
        answer_with_minimum(
            make_site(tmp_path, 50, rows_per_id=40), make_train_query(), train_on_one_id
        )


def test_fraction_of_epoch_reaches_minimum_of_ids(tmp_path):
    site = make_site(tmp_path, 50, rows_per_id=10)
    answer_with_minimum(site, make_train_query(epochs=0.01))
    assert len(set(site.dataset.ids[site.inputs.used_mask])) >= 32


def test_subsample_does_not_omit_fewer_rows_than_minimum(tmp_path):
    site = make_site(tmp_path, 200)
    sizes = [
        len(site.protection.subsample_indices(site.retained, fraction)) for fraction in (0.5, 0.99)
    ]
    assert sizes == [100, 200]


def test_scored_groups_count_ids(tmp_path):
    query = Evaluate(models=[], recall_tolerances=[0, 0])
    groups = select_evaluation_groups(
        make_site(tmp_path, 50, 20, forget=[0], holdout_id_count=9), query
    )
    assert not groups.union.any()


@pytest.mark.parametrize(
    ("group", "first_request", "second_request"),
    [("holdout", [], [199]), ("training", [], [0]), ("members", range(30), range(29))],
)
def test_scored_groups_do_not_differ_by_one_id(tmp_path, group, first_request, second_request):
    query = Evaluate(models=[], recall_tolerances=[0, 0], training_classes=[0, 1])
    first, second = (
        getattr(select_evaluation_groups(make_site(tmp_path, 200, 1, forget, 50), query), group)
        for forget in (first_request, second_request)
    )
    assert second.sum() >= 10 and (first ^ second).sum() >= 10


def test_metadata_predicts_whether_small_holdout_is_scored(tmp_path):
    before, after = (make_site(tmp_path, 60, 1, forget, 15) for forget in ([], [59]))
    assert (
        collect_client_metadata(before, MetadataQuery()).can_score
        and collect_client_metadata(after, MetadataQuery()).can_score
    )
    assert (
        select_evaluation_groups(
            before, Evaluate(models=[], recall_tolerances=[0, 0])
        ).holdout.sum()
        == 15
    )
    assert not collect_client_metadata(after, MetadataQuery()).can_score


@pytest.mark.parametrize(("removed_count", "is_exact"), [(1, False), (40, True)])
def test_editing_many_rows_does_not_hide_a_small_removal(tmp_path, removed_count, is_exact):
    """The sums of the unedited columns would differ by just the removed rows."""
    path, keys = tmp_path / "audit", np.arange(200, dtype=np.uint64)
    assert RowSetAudit(path, keys, keys).register_set(np.ones(200, bool), Scope.SUMS, 32) == 0
    audit = RowSetAudit(path, np.where(keys >= 150, keys + 1000, keys), keys, original_keys=keys)
    assert (audit.register_set(keys >= removed_count, Scope.SUMS, 32) == 0) == is_exact
