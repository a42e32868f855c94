"""A client's dataset statistics, in a form that can be masked and summed."""

from fractions import Fraction

from fedunlearn.federation.client.dataset_statistics import compute_dataset_statistics
from fedunlearn.federation.client.metadata import count_rows
from fedunlearn.federation.client.site import Site
from fedunlearn.messages import ColumnSums, ColumnTotals, DatasetStatistics, StatisticsQuery
from fedunlearn.privacy.secure_aggregation.lookup_table import encode_counts
from fedunlearn.privacy.secure_aggregation.masked_counts import add_counts, needs_masked_counts


def handle_statistics_query(site: Site, query: StatisticsQuery) -> DatasetStatistics:
    """Return the class counts, the target sums, and the sums of `query.columns`."""
    metadata = compute_dataset_statistics(site)
    columns = [(metadata.columns or {}).get(name, ColumnSums(kind="")) for name in query.columns]
    category_counts = {
        code * len(columns) + column_index: count
        for column_index, sums in enumerate(columns)
        for code, count in sums.categories.items()
    }
    statistics = DatasetStatistics(
        retained_by_class=metadata.retained_by_class,
        forget_by_class=metadata.forget_by_class,
        columns=[_to_raw_moments(sums) for sums in columns],
        target_sums=metadata.target_sums,
        categories=encode_counts(category_counts, query.cell_count) if columns else [],
    )
    if not needs_masked_counts(site):
        return statistics
    return add_counts(site, query, statistics, count_rows(site, query.needs_labels))


def _to_raw_moments(sums: ColumnSums) -> ColumnTotals:
    """Return sums about zero. Exact fractions preserve a small variance around a large mean."""
    mean = Fraction(sums.mean)
    return ColumnTotals(
        count=sums.count,
        total=sums.count * mean,
        squares=Fraction(sums.squares) + sums.count * mean**2,
        clients_with_missing_values=int(sums.has_missing_values),
    )
