"""Federated training that sums replies in a fixed order, and reports every client failure."""

import math
from collections.abc import Callable, Collection
from dataclasses import fields, replace
from typing import Any

import torch

from fedunlearn.core.config.model_settings import NEWTON
from fedunlearn.core.config.schema import TrainConfig
from fedunlearn.core.errors import FedUnlearnError
from fedunlearn.core.results import RoundRecord
from fedunlearn.core.seeds import derive_seed
from fedunlearn.federation.server.aggregation import (
    AggregationResult,
    AggregationSpec,
    format_failures,
)
from fedunlearn.federation.server.federation import Federation
from fedunlearn.federation.server.strategy import RoundStrategy
from fedunlearn.federation.server.transport import ReplySpec
from fedunlearn.messages import GRADIENT, Reply, Train, Update
from fedunlearn.numerics.generators import create_generator
from fedunlearn.numerics.models.weights import (
    Weights,
    get_mutable_buffers,
    get_trainable_parameters,
)
from fedunlearn.numerics.training import masks
from fedunlearn.numerics.training.optimizers import LocalTrainingConfig, ServerOptimizer


def build_local_config(config: TrainConfig, server_round: int = 1) -> LocalTrainingConfig:
    """Return the clients' settings for `server_round`, with the scheduled learning rate."""
    lr_factor = {
        "constant": 1.0,
        "cosine": (1 + math.cos(math.pi * (server_round - 1) / config.rounds)) / 2,
        "exponential": config.decay ** (server_round - 1),
    }[config.schedule]
    shared_names = {field.name for field in fields(LocalTrainingConfig)} & vars(config).keys()
    proximal = config.proximal_mu if config.strategy == "fedprox" else 0.0
    values = {name: getattr(config, name) for name in shared_names}
    if config.optimizer == NEWTON:  # a method that takes local steps on a convex model
        values["optimizer"] = "sgd"
    return replace(LocalTrainingConfig(**values, proximal=proximal), lr=config.lr * lr_factor)


def build_server_optimizer(config: TrainConfig) -> ServerOptimizer:
    """Return the server optimizer of `config.strategy`, with its defaults for unset values."""
    lr, momentum = (1.0, 0.5) if config.strategy == "fedavgm" else (0.01, 0.9)
    momentum = momentum if config.server_momentum is None else config.server_momentum
    return ServerOptimizer(strategy=config.strategy, lr=config.server_lr or lr, momentum=momentum)


class Training(RoundStrategy):
    """Clients train on their retained rows, and the server steps to their mean, weighted by rows.

    A round succeeds if the fraction `config.quorum` of its clients send a valid reply. A subclass
    can override `sample_clients`, `get_local_config`, `build_query` and `apply_server_step`.
    """

    def __init__(
        self, federation: Federation, config: TrainConfig | None = None, seed: int | None = None
    ) -> None:
        super().__init__(federation, config, seed)
        self.mask: masks.Mask = {}  # if it is not empty, only its entries are trained
        self.server_optimizer = build_server_optimizer(self.config)
        self.server_state: Weights = {}
        self.weights: Weights = {}  # from which the current round started
        self.gradient: Weights = {}  # the latest round's mean, if its query has `with_gradient`
        self.records: list[RoundRecord] = []
        self.contributors: set[str] = set()
        self.plaintext_rounds: Collection[int] = ()  # in which `on_update` gets every update
        self.on_update: Callable[[int, str, Weights, Update], None] = lambda *_: None

    @property
    def is_finished(self) -> bool:
        """Return whether the last round has run."""
        return bool(self.records) and self.records[-1].number >= self.config.rounds

    def sample_clients(self, server_round: int) -> list[str]:
        """Return a seeded sample of the fraction `config.fraction` of the training clients."""
        clients = self.federation.clients.training_clients
        min_count = self.federation.privacy.min_participant_count
        count = max(min_count, round(self.config.fraction * len(clients)))
        generator = create_generator(self.seed, "clients", server_round)
        indices = torch.randperm(len(clients), generator=generator)[:count]
        return [clients[index] for index in sorted(indices.tolist())]

    def get_local_config(self, server_round: int) -> LocalTrainingConfig:
        """Return the settings of the clients' local training in `server_round`."""
        return build_local_config(self.config, server_round)

    def build_query(self, server_round: int) -> Train:
        """Return the query that trains `self.weights` on a client."""
        return Train(
            weights=self.weights,
            local_config=self.get_local_config(server_round),
            seed=derive_seed(self.seed, server_round),
        )

    def apply_server_step(self, server_round: int, mean_weights: Weights) -> Weights:
        """Return the next global model, given `self.weights` and the mean of the clients' models.

        `self.records` already ends with this round.
        """
        parameters, self.server_state = self.server_optimizer.step(
            self.federation.select_parameters(self.weights), mean_weights, self.server_state
        )
        return mean_weights | parameters

    def prepare_round(self, server_round: int, weights: Weights) -> AggregationSpec[Update]:
        """Sample the round's clients, and build the query that trains `weights`."""
        self.weights = weights
        clients, query = self.sample_clients(server_round), self.build_query(server_round)
        query = replace(query, with_holdout_loss=self.federation.privacy.sends_scores)
        self._reference_tensors = self._build_reference_tensors(query)
        is_plaintext = server_round in self.plaintext_rounds

        def report_update(client: str, update: Update) -> None:
            self.on_update(server_round, client, weights, update)

        return AggregationSpec(
            query,
            clients,
            ReplySpec(
                Update,
                self._reference_tensors,
                lambda update: None if update.weight else "trained on no rows",
            ),
            min_reply_count=compute_min_reply_count(len(clients), self.config.quorum),
            plaintext=is_plaintext,
            on_reply=report_update if is_plaintext else None,
        )

    def finish_round(
        self, server_round: int, result: AggregationResult[Update]
    ) -> tuple[Weights, dict[str, float]]:
        """Record the round, average the clients' models, and apply the server step."""
        total = self.require_quorum(server_round, result)
        loss = total.loss / total.weight
        self.record_round(server_round, result, loss)
        means = total.compute_mean(self._reference_tensors)
        gradient_names = [name for name in means if name.endswith(GRADIENT)]
        self.gradient = {name.removesuffix(GRADIENT): means.pop(name) for name in gradient_names}
        mean_weights = masks.scatter_masked_entries(self.weights, self.mask, means)
        weights = self.apply_server_step(server_round, mean_weights)
        return weights, {"loss": loss}

    def require_quorum[R: Reply](self, server_round: int, result: AggregationResult[R]) -> R:
        """Return the round's total, or raise an error if too few clients have replied."""
        failures = result.failures
        if result.total is None:
            raise FedUnlearnError(
                f"Round {server_round} has {len(result.clients)} valid replies of"
                f" {len(result.clients) + len(failures)}, below train.quorum={self.config.quorum}:"
                f" {format_failures(failures)}.",
                code="below-quorum",
            )
        if failures:
            note = f"Round {server_round} left out {format_failures(failures)}."
            self.federation.progress.note(note)
        return result.total

    def record_round(self, server_round: int, result: AggregationResult[Any], loss: float) -> None:
        """Record, report and count a round whose mean training loss is `loss`."""
        federation, failures = self.federation, result.failures
        self.contributors.update(result.clients)
        total = result.get_total()
        record = RoundRecord(
            number=server_round,
            loss=loss,
            holdout_loss=total.holdout_loss / total.holdout_count if total.holdout_count else None,
            excluded_clients=failures,
            masked=result.masked,
        )
        self.records.append(record)
        federation.options.on_round(record)
        if federation.privacy.sends_scores:
            federation.progress.round_finished(server_round, loss)
        federation.transport.cost.rounds += 1

    def _build_reference_tensors(self, query: Train) -> Weights:
        """Return tensors with the names and shapes that a client's reply to `query` must have."""
        model = self.federation.model
        parameter_names = get_trainable_parameters(model)
        names = [*(self.mask or parameter_names), *get_mutable_buffers(model)]
        tensors = {name: self.weights[name] for name in names}
        tensors |= masks.gather_masked_entries(self.weights, self.mask)
        if query.with_gradient:
            tensors |= {name + GRADIENT: tensors[name].float() for name in parameter_names}
        return tensors


def compute_min_reply_count(client_count: int, quorum: float) -> int | None:
    """Return the smallest count that reaches `quorum`, or None if no client may fail."""
    if quorum == 1:
        return None
    # `ceil(quorum * client_count)` can be one too high, because the product is rounded.
    return next(count for count in range(client_count + 1) if count / client_count >= quorum)
