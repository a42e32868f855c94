"""The names of the categories for which a linear model has coefficients."""

from collections.abc import Sequence

from fedunlearn.core.config.schema import Column
from fedunlearn.data.inputs import TableView
from fedunlearn.federation.server.federation import Federation
from fedunlearn.federation.server.local_data import LocalData
from fedunlearn.federation.server.transport import ReplySpec
from fedunlearn.messages.category_names import CategoryNames, CategoryNamesQuery
from fedunlearn.numerics.models.encoding import CODES, UNUSED
from fedunlearn.numerics.models.weights import Weights

type NamesByColumn = dict[str, dict[int, str]]  # and then by code


def list_category_slots(columns: Sequence[Column], weights: Weights) -> list[tuple[str, int]]:
    """Return the column and the code of each one-hot input, in the order of the inputs."""
    names = [column.name for column in columns for _ in range(column.category_count)]
    return list(zip(names, weights[CODES].long().tolist(), strict=True)) if names else []


def collect_category_names(
    data: LocalData, federation: Federation, weights: Weights, known_names: NamesByColumn
) -> NamesByColumn:
    """Return the names of the categories in `weights`, and no others.

    It takes a round trip only if one is not in `known_names`. Under differential privacy, the
    categories come from the test data, and so do their names.
    """
    slots = list_category_slots(federation.spec.columns or (), weights)
    if federation.privacy.has_public_metadata and data.test and isinstance(data.test.x, TableView):
        known_names = known_names | data.test.x.category_names
    texts = {slot: known_names.get(slot[0], {}).get(slot[1]) for slot in slots if slot[1] != UNUSED}
    unnamed = [slot for slot, text in texts.items() if not text]
    if unnamed and not federation.privacy.has_public_metadata:
        reply_spec = ReplySpec(
            CategoryNames,
            validator=lambda reply: None if len(reply.names) == len(unnamed) else "skipped a name",
        )
        total = federation.aggregate_replies(
            CategoryNamesQuery(categories=unnamed), federation.clients.training_clients, reply_spec
        )
        texts |= zip(unnamed, (name.decode_text() for name in total.names), strict=True)
    names: NamesByColumn = {}
    for (column, code), text in texts.items():
        if text:
            names.setdefault(column, {})[code] = text
    return names
