"""The requests that a run has taken over from earlier runs, through `inherit_requests`."""

from dataclasses import field
from hashlib import sha256

from fedunlearn.core.config.fields import define_record
from fedunlearn.core.requests import Request


@define_record
class InheritedRun:
    """An earlier run, as it was when its requests were read."""

    path: str
    key: str  # of its manifest, which names the clients' training records
    ledger_head: str


@define_record
class Inheritance:
    """The content of `inherited-requests.json`. The default is that of a run without the file."""

    runs: list[InheritedRun] = field(default_factory=list)  # with those that they inherited from
    request: Request = field(default_factory=Request)  # its classes are indices of this run's
    class_labels: list[str] = field(default_factory=list)  # also those that this run's model lacks
    has_ids: dict[str, bool] = field(default_factory=dict)  # of the clients that the ids concern


def derive_record_key(run_key: str, client: str) -> str:
    """Return the key under which `client` stores its training record of the run with `run_key`."""
    return sha256(f"{run_key} {client}".encode()).hexdigest()[:32]
