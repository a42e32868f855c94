"""The data on the server's machine: the test data and, in a simulation, each client's."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from fedunlearn.core.config.schema import Config, PrivacyConfig
from fedunlearn.core.errors import InputError, QueryDeclinedError
from fedunlearn.core.notes import Notes
from fedunlearn.core.progress import Progress
from fedunlearn.core.requests import Selection
from fedunlearn.data import sources
from fedunlearn.data.client_dataset import ClientDataset
from fedunlearn.data.simulated import SimulatedData, load_built_in
from fedunlearn.data.targets import decode_targets
from fedunlearn.federation.client.model_cache import ModelCache
from fedunlearn.federation.client.partition import RowPartition
from fedunlearn.federation.client.policy import ClientPolicy
from fedunlearn.federation.client.protection import RowProtection
from fedunlearn.federation.client.site import Site
from fedunlearn.federation.server.federation import Federation


@dataclass(frozen=True, kw_only=True)
class LocalData:
    """The datasets that `config` or the caller names. Each is read on its first access."""

    config: Config
    model_cache: ModelCache  # for evaluating models on these datasets
    client_sources: Mapping[Any, Any] | None = None  # these two override `config.data`
    test_source: Any = None
    skipped_clients: Collection[str] = ()  # their data is not read
    optional_clients: Collection[str] = ()  # they count as unavailable if their data is unreadable
    progress: Progress = field(default_factory=Progress)
    notes: Notes = field(default_factory=Notes)

    @cached_property
    def simulated(self) -> SimulatedData:
        """Return the datasets of a simulation. A deployment has only `test`."""
        config = self.config
        with self.progress.stage("Reading data"):
            if config.data.name != "files":
                return load_built_in(config.data, config.partition, config.seed)
            clients = sources.read_clients(
                self.client_sources,
                config.data,
                config.seed,
                self.skipped_clients,
                self.notes.add,
                self.optional_clients,
            )
            return SimulatedData(clients, self.test)

    @property
    def clients(self) -> dict[str, ClientDataset]:
        """Return the dataset of each simulated client."""
        return self.simulated.clients

    @cached_property
    def test(self) -> ClientDataset | None:
        """Return the test data, if there is any."""
        if self.config.data.name != "files":
            return self.simulated.test
        dataset = sources.read_test_data(self.test_source, self.config.data)
        try:
            return dataset and decode_targets(dataset, self.config.task["name"])
        except QueryDeclinedError as error:
            raise InputError(f"The test data: {error}", code="invalid-test-data") from None


def create_server_site(
    data: LocalData, federation: Federation, dataset: ClientDataset, skipped_classes: list[int]
) -> Site:
    """Create a client context in which all of `dataset` is held out, with no minimum counts."""
    query_context = replace(
        federation.channel.query_context,
        forgotten=Selection(classes=skipped_classes),
        privacy=PrivacyConfig(min_samples=1, min_scored=1),
    )
    name = "the test data" if dataset is data.test else "the probe"
    dataset = replace(dataset, holdout=np.ones(len(dataset), bool))
    policy = ClientPolicy.for_simulation(query_context)
    data.model_cache.frozen_weights = federation.setup.frozen_weights
    partition = RowPartition(name, dataset, query_context, policy)
    protection = RowProtection(partition, on_server=True)
    return Site(partition, data.model_cache, protection=protection, use_features=True)
