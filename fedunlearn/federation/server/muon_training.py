"""Training in few rounds: Muon on the clients, and Nesterov momentum on the server."""

import math
from dataclasses import replace

import torch
from torch import nn

from fedunlearn.federation.server.federation import Federation
from fedunlearn.federation.server.training import Training, build_local_config
from fedunlearn.messages import Train
from fedunlearn.numerics.generators import create_generator
from fedunlearn.numerics.models.weights import Weights, compress_matrices
from fedunlearn.numerics.training.optimizers import LocalTrainingConfig

PEAK_LR, LOCAL_STEP_COUNT = 0.05, 16
LOCAL_MOMENTUM, SERVER_MOMENTUM = 0.8, 0.5
WEIGHT_DECAY = 0.15
OVERFITTING_RISE, ROLLBACK_LR_FACTOR = 0.1, 0.3  # the rise is of the holdout loss, from its minimum
FIRST_ROLLBACK_ROUND, MIN_HOLDOUT_COUNT = 4, 300  # earlier, or on fewer rows, a rise is noise
SHIFT_FRACTION = 0.25  # of `train.shift`, since few epochs need little augmentation
RECURRENT_STEP_COUNT, RECURRENT_BATCH_SIZE = 32, 16  # recurrent layers need more steps
# The largest step of a weight, as a multiple of `train.lr`. A low `train.lr` signals fine-tuning,
# where steps of the usual size would destroy the pretrained features.
MAX_STEP_MULTIPLES = {"sgd": 0.4, "adam": 4.0, "adamw": 4.0}


def is_recurrent(model: nn.Module) -> bool:
    """Return whether `model` has a recurrent layer."""
    return any(isinstance(layer, nn.RNNBase | nn.RNNCellBase) for layer in model.modules())


class MuonTraining(Training):
    """`round_count` rounds whose rate is constant for the first half, and then falls linearly.

    Of the run's settings it keeps the epochs, flips, watermarks and fraction of clients.
    `is_pretrained` turns off the weight decay, which would erase the initial weights.
    """

    def __init__(
        self,
        federation: Federation,
        round_count: int,
        seed: int,
        lr_factor: float = 1.0,
        is_pretrained: bool = False,
    ) -> None:
        config = replace(federation.train, rounds=round_count, quorum=1.0, strategy="fedavg")
        super().__init__(federation, config, seed)
        self.lr_factor, self.is_pretrained = lr_factor, is_pretrained
        self.velocity: Weights = {}
        self.min_holdout_loss, self.best_weights = math.inf, self.weights
        self.rounded_matrices: Weights = {}  # of the current round

    def sample_clients(self, server_round: int) -> list[str]:
        """Return the next clients of a fixed random order, so that few rounds reach the most."""
        clients = self.federation.clients.training_clients
        count = len(super().sample_clients(server_round))
        order = torch.randperm(len(clients), generator=create_generator(self.seed, "client order"))
        indices = order.roll(-count * (server_round - 1))[:count]
        return [clients[index] for index in sorted(indices.tolist())]

    def get_local_config(self, server_round: int) -> LocalTrainingConfig:
        """Return Muon's settings for `server_round`."""
        federation, config = self.federation, self.config
        remaining_rounds = config.rounds - server_round + 1
        lr_factor = self.lr_factor * min(1, 2 * remaining_rounds / (config.rounds + 1))
        max_step_multiple = MAX_STEP_MULTIPLES.get(config.optimizer)
        class_counts: tuple[float, ...] = ()
        if federation.task.is_classifier:
            _, retained_counts = federation.clients.count_rows_by_class(federation.spec.classes)
            class_counts = tuple(retained_counts.tolist())
        step_count = LOCAL_STEP_COUNT
        # The smallest batch of a small client. Fine-tuning needs few steps, and each is costly.
        batch_size = config.batch_size if self.is_pretrained else math.ceil(config.batch_size / 2)
        if is_recurrent(federation.model):
            step_count, batch_size = RECURRENT_STEP_COUNT, min(batch_size, RECURRENT_BATCH_SIZE)
        return replace(
            build_local_config(config),
            optimizer="muon",
            lr=lr_factor * PEAK_LR,
            momentum=LOCAL_MOMENTUM,
            weight_decay=0.0 if self.is_pretrained else WEIGHT_DECAY,
            batch_size=batch_size,
            shift=math.ceil(SHIFT_FRACTION * config.shift),
            max_step_size=max_step_multiple and lr_factor * max_step_multiple * config.lr,
            step_count=step_count,
            class_counts=class_counts,
        )

    def build_query(self, server_round: int) -> Train:
        """Return the query with float16 matrices, which halves the traffic in both directions."""
        self.rounded_matrices = compress_matrices(self.federation.select_parameters(self.weights))
        query = super().build_query(server_round)
        return replace(query, weights=query.weights | self.rounded_matrices)

    def apply_server_step(self, server_round: int, mean_weights: Weights) -> Weights:
        """Add Nesterov momentum to the clients' mean, except in the last round.

        The final model is a plain mean, so that it matches the clients' BatchNorm statistics.
        If the model overfits, the best earlier one takes its place, and the rate is lowered.
        """
        if self._detect_overfitting(server_round):
            self.lr_factor, self.velocity = ROLLBACK_LR_FACTOR * self.lr_factor, {}
            return self.best_weights
        mean_weights = mean_weights | {  # so that rounding errors do not accumulate
            name: mean_weights[name] + (self.weights[name] - rounded)
            for name, rounded in self.rounded_matrices.items()
        }
        if server_round == self.config.rounds:
            return mean_weights
        self.velocity = {
            name: SERVER_MOMENTUM * self.velocity.get(name, 0) + (mean_weights[name] - start)
            for name, start in self.federation.select_parameters(self.weights).items()
        }
        return mean_weights | {
            name: mean_weights[name] + SERVER_MOMENTUM * velocity
            for name, velocity in self.velocity.items()
        }

    def _detect_overfitting(self, server_round: int) -> bool:
        """Track the lowest holdout loss, and return whether this round's is well above it."""
        loss = self.records[-1].holdout_loss
        holdout_count = sum(client.held_out for client in self.federation.clients.values())
        if loss is None or holdout_count < MIN_HOLDOUT_COUNT or self.config.fraction < 1:
            return False  # the losses are noisy, or on different clients in each round
        if loss < self.min_holdout_loss:
            self.min_holdout_loss, self.best_weights = loss, self.weights
        max_loss = self.min_holdout_loss + OVERFITTING_RISE * abs(self.min_holdout_loss)
        return server_round >= FIRST_ROLLBACK_ROUND and loss > max_loss
