"""The messages of secure aggregation."""

from dataclasses import field
from typing import ClassVar

from fedunlearn.core.config.fields import Natural, define_record
from fedunlearn.core.config.schema import PublicKey
from fedunlearn.messages.base import Query, Reply
from fedunlearn.numerics.models.weights import Weights


@define_record
class Layout:
    """The shapes of a masked reply's tensors, and the lengths of its lists of numbers."""

    tensors: dict[str, list[Natural]] = field(default_factory=dict)
    numbers: dict[str, Natural] = field(default_factory=dict)


@define_record
class Masked(Reply):
    """Any other reply, in fixed point and masked."""

    data: Weights
    layout: Layout
    encrypted_seeds: list[str]  # the seed of its self-mask, for each client of the sum


@define_record
class Unmask(Query):
    """Ask one client for the self-mask seeds of the sum with `nonce`."""

    kind: ClassVar[str] = "query.unmask"
    nonce: str
    public_keys: list[PublicKey]
    encrypted_seeds: list[str]  # by each client, for the receiver


@define_record
class Seeds(Reply):
    """The self-mask seed of each client of a sum, in hexadecimal."""

    seeds: list[str]
