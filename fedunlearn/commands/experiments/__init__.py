"""The commands `run` and `compare`. They need every client's rows and retrained models."""

from fedunlearn.commands.context import CommandOptions, RequiredClients

# `Run.federation` uses these too, without the slow imports of this package's modules.
EXPERIMENT_OPTIONS = CommandOptions(
    estimate_rounds=lambda config, _: 3 * config.train.rounds,  # the original and two references
    required_clients=RequiredClients.QUORUM,
    creates_run=True,
    trains_model=True,
    simulation_only=True,
)
