"""The settings sections that belong to one command: `audit`, `engine` and `request`."""

import re
from collections.abc import Callable
from dataclasses import field
from typing import Annotated, Any
from unicodedata import normalize

from pydantic import AfterValidator, Field

from fedunlearn.core.config.fields import (
    BelowOne,
    Count,
    Natural,
    NonNegative,
    Positive,
    define_record,
    restrict_to,
)
from fedunlearn.core.errors import InputError

TRACKERS = ("tensorboard", "mlflow", "wandb")
STUDIES = ("boundaries", "gradcam", "inversion", "malicious")


@define_record
class AuditConfig:
    ledger_hash: Annotated[str, Field(pattern="^[0-9a-f]{64}$")] | None = None
    shadows: Annotated[int, Field(ge=0, multiple_of=2)] = 0
    relapse_rounds: Natural = 5
    traces: bool = True
    studies: list[Annotated[str, restrict_to(*STUDIES)]] = field(default_factory=list)
    # A user's functions, or their dotted names.
    metrics: list[str | Callable[..., Any]] = field(default_factory=list)
    attacks: list[str | Callable[..., Any]] = field(default_factory=list)


ENGINES = ("auto", "ray", "inline", "superlink")
MAX_STREAM_COUNT = 16  # PyTorch has 32 streams for each GPU, and reuses them in turn


def _validate_ray_address(text: str) -> str:
    if not re.fullmatch(r"auto|[^/\s]+:\d{1,5}", text):
        raise ValueError("must be auto, or HOST:PORT as 'ray start --head' prints it")
    return text


@define_record
class EngineConfig:
    name: Annotated[str, restrict_to(*ENGINES)] = "auto"
    address: Annotated[str, AfterValidator(_validate_ray_address)] | None = None
    device: Annotated[str, restrict_to("auto", "cpu", "cuda")] = "auto"
    workers: Count | None = None
    threads: Count | None = None
    streams: Annotated[int, Field(ge=0, le=MAX_STREAM_COUNT)] = 0
    timeout: Positive = 3600.0
    deployment: str = "deployment"
    wait: NonNegative = 60.0


MAX_TICKET_LENGTH = 200


def _normalize_ticket(ticket: str) -> str:
    """Normalize a ticket, and reject control characters, which could forge a line in a log."""
    text = normalize("NFC", ticket).strip()
    if not (0 < len(text) <= MAX_TICKET_LENGTH and text.isprintable()):
        raise InputError(
            f"must be one line of 1 to {MAX_TICKET_LENGTH} printable characters.",
            code="invalid-ticket",
        )
    return text


@define_record
class RequestConfig:
    clients: list[str] = field(default_factory=list)
    classes: list[int | bool | str] = field(default_factory=list)
    samples: str | dict[str, list[str]] | None = None  # a file, or from Python the ids by client
    subject_ids: str | list[str] | None = None  # at any client: ids, one id, or a sample list
    corrected: bool = False  # the ids' rows were edited: only their old versions are to be removed
    deleted: bool = False  # the selected samples may be missing from clients' files and records
    fraction: BelowOne = 0.0
    among: list[Natural] = field(default_factory=list)
    subclass: Natural | None = None
    ticket: Annotated[str, AfterValidator(_normalize_ticket)] | None = None  # the user's identifier

    @property
    def is_empty(self) -> bool:
        """Whether no client, class, sample or subject is selected."""
        has_ids = self.samples or self.subject_ids
        has_selection = self.clients or self.classes or has_ids or self.fraction
        return not has_selection and self.subclass is None
