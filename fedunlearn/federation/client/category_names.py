"""The handler of the query for the names of a table's categories."""

from fedunlearn.data.inputs import TableView
from fedunlearn.federation.client.dataset_statistics import compute_column_sums
from fedunlearn.federation.client.site import Site
from fedunlearn.messages.category_names import CategoryName, CategoryNames, CategoryNamesQuery


def handle_category_names(site: Site, query: CategoryNamesQuery) -> CategoryNames:
    """Return the names of the categories in the column sums: no rare or forgotten one."""
    weights = site.protection.get_row_weights(site.partition.retained_mask)
    sums, table = compute_column_sums(site, weights) or {}, site.dataset.x
    known_names = table.category_names if isinstance(table, TableView) else {}

    def get_name(column: str, code: int) -> str:
        is_counted = column in sums and code in sums[column].categories
        return known_names.get(column, {}).get(code, "") if is_counted else ""

    return CategoryNames(
        names=[CategoryName.from_text(get_name(*category)) for category in query.categories]
    )
