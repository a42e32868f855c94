"""One round of training for simulated clients that run concurrently on one GPU."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import torch

from fedunlearn.federation.client.cohort import CohortMember
from fedunlearn.federation.client.handlers import build_update
from fedunlearn.federation.client.holdout_loss import sum_holdout_loss
from fedunlearn.federation.client.mechanisms import PrivacyMechanism
from fedunlearn.federation.client.model_cache import ModelCache
from fedunlearn.federation.client.site import Site
from fedunlearn.messages import Reply, Train
from fedunlearn.numerics.generators import use_global_seed
from fedunlearn.numerics.models import encoding
from fedunlearn.numerics.models.weights import get_live_state, hash_weights
from fedunlearn.numerics.training.optimizers import LocalTrainingConfig
from fedunlearn.numerics.training.replicas import Replica, train_replicas


class ReplicaPool:
    """Keeps replicas, with their graphs, for as long as the model and the settings stay valid."""

    def __init__(self) -> None:
        self._key: object = None
        self._replicas: list[Replica] = []

    def train_members(
        self, members: Sequence[CohortMember], query: Train, mechanism: PrivacyMechanism
    ) -> list[Reply]:
        """Return what `handle_train` would for each member. It is valid until the next call."""
        sites, config = [member.site for member in members], query.local_config
        model, cache = sites[0].load(query.weights), sites[0].runner.cache
        statistics_hash = hash_weights(encoding.get_table_statistics(model))
        clients, holdout_sums, sample_counts = [], [], []
        with use_global_seed(0, torch.device("cpu")):
            for member, site in zip(members, sites, strict=True):
                site.runner.transform, cache.samples_passed = sites[0].transform, 0
                scored_sites = [site] if query.with_holdout_loss else []
                holdout_sums.append(sum_holdout_loss(scored_sites, model))
                member.prepare_watermarks(model, config.marks, statistics_hash)
                clients.append(member.draw_batches(query))
                sample_counts.append(cache.samples_passed + sum(clients[-1].batch_sizes))
            replicas = self._get_replicas(sites, config)
        state = list(get_live_state(model).values())
        with ExitStack() as bypasses:
            for replica in replicas:
                with torch.no_grad():
                    torch._foreach_copy_(list(get_live_state(replica.model).values()), state)
                if config.marks:  # a table is watermarked after it has been encoded
                    bypasses.enter_context(encoding.bypass_table_encoder(replica.model))
            losses = train_replicas(replicas, clients, config)
        replies = []
        for index, site in enumerate(sites):
            update = build_update(
                replicas[index].model, query, len(site.retained), losses[index], holdout_sums[index]
            )
            update = replace(update, samples_passed=sample_counts[index])
            replies.append(mechanism.postprocess_reply(site, query, update))
        return replies

    def _get_replicas(self, sites: Sequence[Site], config: LocalTrainingConfig) -> list[Replica]:
        """Return a replica for each of `sites`, which have the same task."""
        site = sites[0]
        settings = bool(config.marks), config.mixed_precision, config.optimizer, config.batch_size
        key = site.query_context.model, site.task, settings
        if key != self._key:
            self._key, self._replicas = key, []
        while len(self._replicas) < len(sites):
            built = site.runner.get_cached_model(ModelCache(site.runner.cache.supplied_model))
            self._replicas.append(Replica(built.model, built.transform, site.task, config))
        return self._replicas[: len(sites)]
