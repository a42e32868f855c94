"""Class counts and table statistics, where the server may learn only their totals."""

from collections.abc import Callable
from dataclasses import replace

from fedunlearn.core.errors import FedUnlearnError
from fedunlearn.federation.server.participants import Participants
from fedunlearn.messages import ColumnSums, ColumnTotals, DatasetStatistics, StatisticsQuery
from fedunlearn.privacy.secure_aggregation.lookup_table import decode_counts
from fedunlearn.privacy.secure_aggregation.masked_counts import (
    distribute_counts,
    list_common_labels,
)

LOOKUP_TABLE_SIZES = [64 * 4**power for power in range(7)]  # tried until the categories fit


def aggregate_dataset_statistics(
    clients: Participants, aggregate_statistics: Callable[[StatisticsQuery], DatasetStatistics]
) -> Participants:
    """Return `clients` with the federation's class counts and sums in place of each client's."""
    column_names = sorted({name for table in clients.tables.values() for name in table})
    for cell_count in LOOKUP_TABLE_SIZES:
        query = StatisticsQuery(
            columns=column_names, cell_count=cell_count, labels=list_common_labels(clients)
        )
        total = aggregate_statistics(query)
        if (category_counts := decode_counts(total.categories)) is not None:
            break
    else:
        raise FedUnlearnError(
            "The tables have too many categories. Name some columns in data.ignore.",
            code="too-many-categories",
        )
    columns = [_center_totals(totals) for totals in total.columns]
    for key, count in category_counts.items():
        code, column_index = divmod(key, len(column_names))
        columns[column_index].categories[code] = count
    clients = Participants(
        {
            name: replace(
                metadata,
                retained_by_class=total.retained_by_class,
                forget_by_class=total.forget_by_class,
            )
            for name, metadata in distribute_counts(clients, query, total).items()
        }
    )
    clients = clients.with_column_totals(dict(zip(column_names, columns, strict=True)))
    return clients.with_target_totals(total.target_sums)


def _center_totals(totals: ColumnTotals) -> ColumnSums:
    """Convert a column's raw moments into its mean and its sum of squared deviations."""
    mean = totals.total / max(totals.count, 1)
    squares = max(0.0, float(totals.squares - totals.total * mean))
    return ColumnSums(
        kind="",
        count=totals.count,
        mean=float(mean),
        squares=squares,
        has_missing_values=bool(totals.clients_with_missing_values),
    )
