"""The training rounds that follow the removal of information from a model."""

from collections.abc import Sequence
from dataclasses import replace

from fedunlearn.federation.server.federation import Federation
from fedunlearn.federation.server.training import Training
from fedunlearn.messages import Train
from fedunlearn.numerics.training import masks
from fedunlearn.numerics.training.optimizers import LocalTrainingConfig


class Relearning(Training):
    """Training in which every retained client takes part, and none may fail.

    There is one round for each of `lr_factors`, which scale `train.lr`. With a `mask`, only its
    entries are trained and sent back. The last round recomputes the norm layers' statistics,
    because the old ones depend on the forgotten rows too.
    """

    def __init__(
        self,
        federation: Federation,
        lr_factors: Sequence[float],
        seed: int,
        mask: masks.Mask | None,
    ) -> None:
        config = replace(
            federation.train, rounds=len(lr_factors), fraction=1.0, quorum=1.0, schedule="constant"
        )
        super().__init__(federation, config, seed)
        self.lr_factors, self.mask = lr_factors, mask or {}
        # A few rounds are too few for a server optimizer's moments to build up.
        self.server_optimizer = replace(self.server_optimizer, strategy="fedavg")

    def get_local_config(self, server_round: int) -> LocalTrainingConfig:
        """Return the run's local settings, with the learning rate scaled for `server_round`."""
        local_config = super().get_local_config(server_round)
        return replace(local_config, lr=local_config.lr * self.lr_factors[server_round - 1])

    def build_query(self, server_round: int) -> Train:
        """Return the training query, with the mask."""
        return replace(
            super().build_query(server_round),
            packed_mask=masks.pack_mask(self.mask) or None,
            recompute_batch_norm=server_round == self.config.rounds,
        )
