"""A real client enforces its operator's policy, whatever settings the server sends."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from flwr.app import Context, RecordDict

import fedunlearn
from fedunlearn.core.config.schema import DataConfig, PrivacyConfig
from fedunlearn.core.requests import Selection
from fedunlearn.messages import (
    MetadataQuery,
    QueryContext,
    Update,
)
from fedunlearn.runtime.engines.inline import InlineGrid
from tests import models
from tests.client.sites import FEATURE_COUNT, SPEC, WEIGHTS, build_app, make_train_query, send_query
from tests.federations import CLIENT_NAMES, write_clients

# The server asks for minimums of 1.
PERMISSIVE_CONTEXT = QueryContext(
    seed=0, privacy=PrivacyConfig(min_samples=1, min_scored=1), model=SPEC
)


def test_server_cannot_lower_minimum_list_ids_or_name_function():
    assert "min_samples=32" in send_query(
        build_app(5), make_train_query(), PERMISSIVE_CONTEXT, Update
    )
    assert "simulation-only" in send_query(
        build_app(50), MetadataQuery(fraction=0.9), PERMISSIVE_CONTEXT
    )
    typo_context = replace(PERMISSIVE_CONTEXT, forget=Selection(ids=["12x"]))
    assert send_query(build_app(50), MetadataQuery(), typo_context).unknown_id_hints == {
        "12x": None
    }
    custom_context = replace(
        PERMISSIVE_CONTEXT, model=replace(SPEC, name="custom", target="tests.models.build_mlp")
    )
    assert "function-not-allowed" in send_query(
        build_app(50), make_train_query(), custom_context, Update
    )


def test_update_covers_min_samples_for_any_local_config():
    update = send_query(
        build_app(FEATURE_COUNT),
        make_train_query(batch_size=1, epochs=1e-9),
        PERMISSIVE_CONTEXT,
        Update,
    )
    assert (update.values["1.weight"] != WEIGHTS["1.weight"]).any(0).sum() >= 32


def test_error_text_is_not_sent_to_server():
    def load_rows(context, query_context):
        raise fedunlearn.InputError("Row of Jane Doe is bad")

    assert "Jane" not in send_query(
        fedunlearn.client_app(load_rows), MetadataQuery(), PERMISSIVE_CONTEXT
    )


def test_difference_of_metadata_sums_does_not_reveal_row(tmp_path):
    generator = np.random.default_rng(0)
    sparse = np.where(np.arange(400) % 8 == 0, generator.normal(size=400), np.nan)
    frame = pd.DataFrame({"id": range(400), "age": generator.normal(size=400), "sparse": sparse})
    frame.assign(label=np.arange(400) % 2).to_csv(tmp_path / "north.csv", index=False)
    config, replies = {"data": str(tmp_path / "north.csv")}, []
    for forget_ids in ([], ["8"], ["8", "16"], ["24"]):
        query_context = replace(
            PERMISSIVE_CONTEXT,
            model=None,
            data=DataConfig(holdout=0),
            forget=Selection(ids=forget_ids),
        )
        replies.append(
            send_query(
                fedunlearn.client_app(fedunlearn.node_rows),
                MetadataQuery(),
                query_context,
                node_config=config,
            )
        )
    for reply, forget_ids in zip(replies[1:], ([8], [8, 16], [24]), strict=True):
        assert reply.forget_by_class == [] and reply.columns["age"].count == 400 - len(forget_ids)
        for name in ("age", "sparse"):
            before, after = (
                metadata.columns[name].count * metadata.columns[name].mean
                for metadata in (replies[0], reply)
            )
            assert abs(before - after - frame[name][forget_ids].sum()) > 1e-4


class RealNodeGrid(InlineGrid):
    """SuperNodes with separate node configs, whose ids change when they restart."""

    def __init__(self, data_directory, first_node):
        super().__init__({}, 60)
        self.configs = {
            first_node + index: {
                "data": str(data_directory / f"{name}.npz"),
                "allow": "tests.models.RowTrackingModel",
            }
            for index, name in enumerate(CLIENT_NAMES)
        }
        self.node_app = fedunlearn.client_app(fedunlearn.node_rows)

    def get_node_ids(self):
        return list(self.configs)

    def pull_messages(self, message_ids):
        message = self.queue.pop(next(iter(message_ids)))
        node = message.metadata.dst_node_id
        return [self.node_app(message, Context(0, node, self.configs[node], RecordDict(), {}))]


@pytest.mark.integration
def test_real_nodes_keep_names_across_restarts(tmp_path):
    write_clients(tmp_path, numbered=True)

    def open_run(first_node):
        return fedunlearn.Run(
            {"_target_": "tests.models.RowTrackingModel"},
            dir=tmp_path / "run",
            data="files",
            nodes=3,
            grid=RealNodeGrid(tmp_path / "clients", first_node),
        )

    open_run(10).train(rounds=2)
    open_run(20).forget(clients=["east"], samples={"north": ["r5"]})
    models.RowTrackingModel.trained_on.clear()
    open_run(30).train(rounds=3)
    assert (
        min(models.RowTrackingModel.trained_on) >= 2000
        and 2005 not in models.RowTrackingModel.trained_on
    )
    with pytest.raises(fedunlearn.InputError, match="nearest is 'west'"):
        open_run(40).forget(clients=["wets"])
