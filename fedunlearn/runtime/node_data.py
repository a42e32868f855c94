"""Load the rows of a node that Flower started."""

from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from flwr.app import Context

from fedunlearn.core.config.fields import get_type_adapter
from fedunlearn.core.config.schema import DataConfig
from fedunlearn.core.errors import QueryDeclinedError
from fedunlearn.data import sources
from fedunlearn.data.client_dataset import ClientDataset, SourceDataset
from fedunlearn.data.client_paths import get_client_name
from fedunlearn.data.simulated import load_built_in
from fedunlearn.federation.client.policy import parse_list
from fedunlearn.messages import QueryContext


def node_rows(
    context: Context, query_context: QueryContext
) -> tuple[str, ClientDataset, QueryContext]:
    """Return a node's name and rows: the data in its config, or its partition of a simulation."""
    config = context.node_config
    if is_simulated(config):
        return *_get_simulated_client(config, query_context), query_context
    if "data" not in config and "function" not in config:
        raise QueryDeclinedError(
            "Its operator must name its data, with --node-config 'data=\"FILE\"'.",
            code="data-source-required",
        )
    source_dataset = load_node_data(context.run_id, tuple(config.items()))
    dataset = source_dataset.split_holdout(query_context.data.holdout, query_context.seed)
    node_name = config.get("name") or get_client_name(Path(str(config.get("data", "node"))))
    return query_context.client or str(node_name), dataset, query_context


def is_simulated(config: Mapping[str, Any]) -> bool:
    """Return whether `config` is that of a simulated node, which has a partition id and no data."""
    return "partition-id" in config and "data" not in config and "function" not in config


@lru_cache(maxsize=1)
def load_node_data(run_id: int, config_items: tuple[tuple[str, Any], ...]) -> SourceDataset:
    """Read the data that the node's config names, once per `run_id`, so that deletions are seen.

    The operator also sets the columns' roles, or the server could ask for people's names as labels.
    """
    config = dict(config_items)
    settings: dict[str, Any] = {}
    for key in config.keys() & {"label", "id", "input", "encoding", "date-format"}:
        value = config[key]
        settings[key.replace("-", "_")] = list(value) if isinstance(value, tuple) else value
    data_config = DataConfig(
        **settings,
        image_range=parse_list(config.get("image-range", "")) or None,  # type: ignore[arg-type]
        categories=parse_list(config.get("categories", "")),
        ignore=parse_list(config.get("ignore", "")),
    )
    if "function" in config:
        source = sources.call_data_function(config["function"])
    else:
        source = config["data"]
    return sources.read_data_source(source, data_config, "Its data")


def _get_simulated_client(
    config: Mapping[str, Any], query_context: QueryContext
) -> tuple[str, ClientDataset]:
    adapter = get_type_adapter(QueryContext)
    settings_json = adapter.dump_json(query_context, include={"seed", "data", "partition"})
    clients = _load_simulated_clients(settings_json)
    if config["num-partitions"] != len(clients):
        raise QueryDeclinedError(
            f"The simulation has {config['num-partitions']} SuperNodes for {len(clients)} clients."
            f" Add --federation-config num-supernodes={len(clients)}.",
            code="supernode-count-mismatch",
        )
    return clients[int(config["partition-id"])]


@lru_cache(maxsize=1)
def _load_simulated_clients(settings_json: bytes) -> list[tuple[str, ClientDataset]]:
    settings = get_type_adapter(QueryContext).validate_json(settings_json)
    if settings.data.name == "files":
        return list(sources.read_clients(None, settings.data, settings.seed, ()).items())
    return list(load_built_in(settings.data, settings.partition, settings.seed).clients.items())
