"""Every reply passes the chain of privacy mechanisms."""

from dataclasses import replace

import pytest
import torch

from fedunlearn.federation.client.mechanisms import PrivacyMechanism, answer_query
from fedunlearn.messages import (
    BudgetQuery,
    Curvature,
    Diagonals,
    MetadataQuery,
    NameQuery,
    NameReply,
    PrivacyBudget,
    QueryContext,
    Train,
    Update,
)
from fedunlearn.privacy.differential_privacy import client_budget
from fedunlearn.privacy.min_sample_count import MinSampleCount
from tests.client.sites import (
    SPEC,
    WEIGHTS,
    build_app,
    build_site,
    make_one_hot_dataset,
    make_train_query,
    send_query,
)

BUDGET = PrivacyBudget(
    run_key="0" * 32,
    epsilon=1,
    delta=1e-5,
    max_grad_norm=1,
    rounds=1,
    epochs=1,
    batch_size=1000,
    labels=[],
)
PLAIN_CONTEXT = QueryContext(seed=0, model=SPEC, device="cpu")
PRIVATE_CONTEXT = replace(PLAIN_CONTEXT, budget=BUDGET)


@pytest.fixture
def set_count_noise(monkeypatch):
    """Return a setter of the noise in a client's sample count, and skip the slow accountant."""
    monkeypatch.setattr(client_budget.accounting, "require_opacus", lambda: None)
    monkeypatch.setattr(client_budget.accounting, "get_noise_multiplier", lambda *_: 5.0)
    monkeypatch.setattr(client_budget, "compute_epsilon", lambda *_: 0.0)

    def set_count_noise(noise):
        deviations = noise / client_budget.COUNT_NOISE
        monkeypatch.setattr(client_budget, "draw_secure_normal", lambda _: deviations)

    return set_count_noise


def test_query_and_reply_pass_mechanisms_in_opposite_orders(tmp_path):
    prepared = []

    class AppendSuffix(PrivacyMechanism):
        def __init__(self, suffix):
            self.suffix = suffix

        def prepare_site(self, site, query):
            prepared.append(self.suffix)
            return site

        def postprocess_reply(self, site, query, reply):
            return replace(reply, name=reply.name + self.suffix)

    site = build_site(make_one_hot_dataset(40), tmp_path)
    mechanisms = [AppendSuffix("1"), AppendSuffix("2")]
    reply = answer_query(site, NameQuery(), lambda site, _: NameReply(name=site.name), mechanisms)
    assert (prepared, reply.name) == (["2", "1"], "north12")


def test_private_update_passes_min_sample_count(set_count_noise, monkeypatch):
    set_count_noise(0)
    replies, postprocess_reply = [], MinSampleCount.postprocess_reply

    def record_reply(self, site, query, reply):
        replies.append(reply)
        return postprocess_reply(self, site, query, reply)

    monkeypatch.setattr(MinSampleCount, "postprocess_reply", record_reply)
    update = send_query(build_app(50), make_train_query(), PRIVATE_CONTEXT, Update)
    assert len(replies) == 1
    torch.testing.assert_close(replies[0].values, update.values)


@pytest.mark.parametrize(("row_count", "noisy_count"), [(20, 45), (45, 20), (31, 32), (32, 31)])
def test_private_reply_depends_on_noisy_count_only(set_count_noise, row_count, noisy_count):
    set_count_noise(noisy_count - row_count)
    app = build_app(row_count)
    assert send_query(app, MetadataQuery(), PRIVATE_CONTEXT).retained == noisy_count
    reply = send_query(app, make_train_query(), PRIVATE_CONTEXT, Update)
    if noisy_count < 32:
        assert "below-min-samples" in reply
    else:
        assert (reply.weight, reply.samples_passed) == (noisy_count, noisy_count)


def test_custom_handlers_cannot_bypass_differential_privacy(set_count_noise):
    set_count_noise(0)
    calls = []
    app = build_app(50, dict.fromkeys([Train, Curvature], lambda _, query: calls.append(query)))
    update = send_query(app, make_train_query(), PRIVATE_CONTEXT, Update)
    assert (update.values["1.weight"] != WEIGHTS["1.weight"]).all()  # noise in the unused features
    curvature = Curvature(weights=WEIGHTS, estimator="exact", seed=0)
    assert "dp-query-unsupported" in send_query(app, curvature, PRIVATE_CONTEXT, Diagonals)
    assert not calls


def test_node_with_budget_cap_declines_run_without_budget():
    app, node_config = build_app(50), {"epsilon": 3}
    assert "dp-required" in send_query(app, make_train_query(), PLAIN_CONTEXT, Update, node_config)
    assert send_query(app, NameQuery(), PLAIN_CONTEXT, NameReply, node_config).name == "north"


def test_budget_query_needs_budget():
    assert "dp-required" in send_query(build_app(50), BudgetQuery(rounds=1), PLAIN_CONTEXT)
