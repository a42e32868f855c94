"""The clients' updates from past training rounds, stored for the methods that replay them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save

from fedunlearn.core.atomic import write_file
from fedunlearn.core.config.schema import TrainConfig
from fedunlearn.messages import Update
from fedunlearn.numerics.models.weights import Weights


@dataclass(frozen=True)
class RoundHistory:
    """The files of the rounds that `train.history` selects, in `directory`."""

    directory: Path
    config: TrainConfig

    @property
    def rounds(self) -> list[int]:
        """The stored rounds: the first, every `train.history`-th after it, and the last."""
        last_round, interval = self.config.rounds, self.config.history
        return sorted({*range(1, last_round + 1, interval), last_round}) if interval else []

    @property
    def is_complete(self) -> bool:
        """Whether there are rounds to store, and all of them are stored."""
        return bool(self.rounds) and all(
            self._get_path(round_number).exists() for round_number in self.rounds
        )

    def record_update(
        self, round_number: int, client: str, start_weights: Weights, update: Update
    ) -> None:
        """Store the update of `client` and `start_weights`, if the round is in `rounds`."""
        if round_number in self.rounds:
            if not self._get_path(round_number).exists():
                write_file(self._get_path(round_number), save(start_weights))
            write_file(
                self._get_path(round_number, client),
                save(update.values, {"rows": str(update.weight)}),
            )

    def delete_rounds_after(self, round_number: int) -> None:
        """Delete the rounds after a checkpoint, which are about to be run again."""
        for path in self.directory.glob("*.safetensors"):
            if int(path.name.split("-")[0]) > round_number:
                path.unlink()

    def read_start_weights(self, round_number: int) -> Weights:
        """Read the global weights from which the round started."""
        return load_file(self._get_path(round_number))

    def read_updates(self, round_number: int, clients: Iterable[str]) -> Iterator[Update]:
        """Yield the updates of those of `clients` that took part in the round."""
        for path in filter(
            Path.exists, (self._get_path(round_number, client) for client in clients)
        ):
            with safe_open(path, "pt") as file:
                yield Update(values=load_file(path), weight=float(file.metadata()["rows"]))

    def _get_path(self, round_number: int, client: str | None = None) -> Path:
        # The name is hashed, since a client's name need not be a safe file name.
        owner = "start" if client is None else sha256(client.encode()).hexdigest()[:16]
        return self.directory / f"{round_number:05}-{owner}.safetensors"
