"""No per-parameter sum is computed from fewer than `privacy.min_samples` rows."""

from dataclasses import asdict
from uuid import uuid4

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedunlearn.core.config.method_registry import get_method_classes
from fedunlearn.core.errors import InputError
from fedunlearn.core.evaluation_statistics import EvaluationStatistics
from fedunlearn.federation.client import evaluation, handlers
from fedunlearn.messages import Curvature, Diagonals, Evaluate, MethodStep, Update
from fedunlearn.messages.method_steps import encode_arguments
from tests.client.sites import (
    FEATURE_COUNT,
    WEIGHTS,
    answer_with_minimum,
    build_site,
    make_one_hot_dataset,
    make_train_query,
)


@pytest.fixture(scope="module")
def make_site(tmp_path_factory):
    """Return a factory of clients that share no state, and forget their first rows."""
    state_directory = tmp_path_factory.mktemp("state")

    def make_site(row_count, forget_count, holdout_count=0):
        dataset = make_one_hot_dataset(row_count, holdout_count)
        return build_site(dataset, state_directory, range(forget_count), uuid4().hex)

    return make_site


def compute_gradient(site, row_count):
    model = site.load(WEIGHTS)
    site.compute_loss(model, site.retained[:row_count]).backward()
    return {name: tensor.grad for name, tensor in model.named_parameters()}


def find_contributing_rows(sums):
    return set() if sums is None else set(sums["1.weight"][0].nonzero()[:, 0].tolist())


@pytest.mark.parametrize(
    ("required_count", "build_reply"),
    [
        (32, lambda gradient: Update(values=gradient)),
        (64, lambda gradient: Diagonals(forget=gradient, retain=gradient)),
    ],
)
def test_custom_handler_must_read_minimum_for_each_sum(make_site, required_count, build_reply):
    def answer(row_count):
        return answer_with_minimum(
            make_site(FEATURE_COUNT, 0),
            make_train_query(),
            lambda site, query: build_reply(compute_gradient(site, row_count)),
        )

    assert answer(required_count).samples_passed == required_count
    with pytest.raises(InputError, match="below-min-samples"):
        answer(required_count - 1)


@given(
    st.integers(1, FEATURE_COUNT),
    st.integers(0, FEATURE_COUNT),
    st.sampled_from(["exact", "importance"]),
)
def test_diagonals_are_disjoint_and_meet_minimum(make_site, row_count, forget_count, estimator):
    query = Curvature(weights=WEIGHTS, estimator=estimator, seed=0)
    reply = handlers.handle_curvature(make_site(row_count, forget_count), query)
    forget_rows, retained_rows = map(find_contributing_rows, (reply.forget, reply.retain))
    assert not forget_rows & retained_rows
    assert all(len(rows) == 0 or len(rows) >= 32 for rows in (forget_rows, retained_rows))
    if forget_count and row_count >= 32:
        requested_rows = set(range(min(forget_count, row_count)))
        assert forget_rows >= requested_rows
        assert len(forget_rows) == max(32, len(requested_rows))


def test_client_below_minimum_declines_training(make_site):
    with pytest.raises(InputError, match=r"min_samples=32.*below-min-samples"):
        handlers.handle_train(make_site(40, 9), make_train_query())


@pytest.mark.parametrize("method", ["fedquit", "puf", "pga"])
def test_method_step_pads_forget_rows_or_declines(make_site, method):
    arguments, tensors = encode_arguments({"radius": 9, "last_parameters": WEIGHTS})
    query = MethodStep(
        method=asdict(get_method_classes()[method]()),
        weights=WEIGHTS,
        local_config=make_train_query().local_config,
        seed=0,
        arguments=arguments,
        tensors=tensors,
    )
    with pytest.raises(InputError, match="below-min-samples"):
        answer_with_minimum(make_site(31, 1), query)
    values = answer_with_minimum(make_site(50, 1), query).values
    is_changed = values["1.weight"] != WEIGHTS["1.weight"]
    assert len(find_contributing_rows({"1.weight": is_changed})) == 32


def test_group_below_min_scored_is_not_scored(make_site):
    query = Evaluate(models=[WEIGHTS], recall_tolerances=[0, 0])
    reply = evaluation.handle_evaluate(make_site(60, 20, holdout_count=9), query)
    assert reply.statistics == [EvaluationStatistics()]
    (statistics,) = evaluation.handle_evaluate(make_site(60, 9, holdout_count=20), query).statistics
    assert (statistics.holdout_count, statistics.matched_count) == (20, 0)
