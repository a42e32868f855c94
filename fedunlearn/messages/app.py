"""What the server and a node exchange about the training of a Flower app."""

from dataclasses import field
from typing import ClassVar

from fedunlearn.core.config.fields import Natural, NonNegative, define_record
from fedunlearn.messages.base import Query, RecordKey, Reply

# The key of the record that is added to the app's messages. Its handlers and mods never see it.
HEADER_KEY = "fedunlearn"


@define_record
class RoundHeader:
    """The header of a message from the app's strategy."""

    record_key: RecordKey  # names the receiver's training plan
    is_retraining: bool
    watermark_strength: NonNegative


@define_record
class RoundReport:
    """The header of a reply from the app's train handler."""

    uses_planned_rows: bool  # it trained through a DataLoader on the rows from `data`
    sample_count: Natural
    settings: dict[str, int | float | str] = field(default_factory=dict)  # observed, of `train`


@define_record
class BeginRetraining(Query):
    """Plan the training on the retained rows, and call the app's purge hook."""

    kind: ClassVar[str] = "query.begin_retraining"


@define_record
class FinishRequest(Query):
    """Exclude the request's rows from all later training, and purge the app's state."""

    kind: ClassVar[str] = "query.finish_request"
    was_retrained: bool  # so `BeginRetraining` has purged the retained clients


@define_record
class StateReport(Reply):
    """The app's state at a node that is older than the request."""

    record_names: list[str]  # in `context.state`
    has_purge_hook: bool
