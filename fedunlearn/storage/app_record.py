"""How a Flower app has trained a run, so that a later process can repeat it."""

from dataclasses import field
from typing import Any

from fedunlearn.core.config.fields import define_record


@define_record
class AppRecord:
    """The arguments of the strategy's `start`. Values are in the JSON form of `encode_value`."""

    array_names: dict[str, str]  # from each exchanged array to its tensor in the model
    train_configs: list[tuple[int, Any]]  # each with the first round to which it applies
    start_options: dict[str, Any]  # the other arguments that are not functions
    # The clients whose train handlers were not seen to read their rows through a DataLoader.
    unplanned_clients: list[str] = field(default_factory=list)
