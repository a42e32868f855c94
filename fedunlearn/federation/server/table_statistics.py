"""One schema for the clients' tables, and its statistics from the rows that are retained."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from fedunlearn.core.config.schema import Column
from fedunlearn.core.errors import InputError, format_list
from fedunlearn.data.client_dataset import (
    CATEGORY,
    DATE,
    EMPTY,
    GROUPED,
    NUMBER,
    ROW_NUMBER,
    UNCLEAR_DATE,
)
from fedunlearn.messages import ColumnSums
from fedunlearn.numerics.models.encoding import (
    CODES,
    DISABLED_SCALE,
    MEAN,
    SCALE,
    UNUSED,
    get_encoded_width,
)
from fedunlearn.numerics.models.weights import Weights

Tables = Mapping[str, Mapping[str, ColumnSums]]  # by client, and then by column

MAX_CATEGORY_COUNT = 200  # one-hot inputs for each column
KIND_DESCRIPTIONS = {NUMBER: "numbers", DATE: "dates", CATEGORY: "text"}


def find_row_number_columns(tables: Tables) -> set[str]:
    """Return the columns that only number the rows at any client."""
    return {name for table in tables.values() for name in table if table[name].kind == ROW_NUMBER}


def merge_column_schemas(tables: Tables) -> list[Column]:
    """Return the run's columns, in the first client's order.

    A column with too few values at every client gives the model no input.
    """
    first_client, first_table = next(iter(tables.items()))
    columns = []
    unused = find_row_number_columns(tables)
    for client, table in tables.items():
        if differing := (table.keys() ^ first_table.keys()) - unused:
            raise InputError(
                f"The tables of clients {first_client} and {client} differ in the columns"
                f" {format_list(sorted(differing))}. Add them, or name them in data.ignore.",
                code="column-mismatch",
            )
    for name in first_table:
        if name in unused:
            continue
        sums = [table[name] for table in tables.values()]
        number = any(client_sums.count for client_sums in sums)
        gaps = number and any(client_sums.has_missing_values for client_sums in sums)
        slots = min(len(_count_categories(sums)), MAX_CATEGORY_COUNT)
        date = number and any(client_sums.kind == DATE for client_sums in sums)
        columns.append(
            Column(
                name=name,
                is_numeric=number,
                has_missing_values=gaps,
                category_count=slots,
                is_date=date,
            )
        )
    check_kinds(tables, columns)
    return columns


def check_kinds(tables: Tables, columns: Sequence[Column]) -> None:
    """Raise an `InputError` if a column is unreadable, or its kind differs between clients."""
    for column in columns:
        sources = {table[column.name].kind: f"client {name}" for name, table in tables.items()}
        if UNCLEAR_DATE in sources:
            raise InputError(
                f"The dates in column '{column.name}' at {sources[UNCLEAR_DATE]} can be read in two"
                " ways, or not all in one. Write them like 2024-02-01, give their format, as in"
                " data.date_format=%d/%m/%Y, or name the column in data.categories or data.ignore.",
                code="ambiguous-dates",
            )
        if GROUPED in sources:
            raise InputError(
                f"The numbers in column '{column.name}' at {sources[GROUPED]} have separators of"
                " thousands. Save them without, or name the column in data.categories.",
                code="thousands-separators",
            )
        if ROW_NUMBER in sources:
            sources[NUMBER] = sources[ROW_NUMBER]
        kind = DATE if column.is_date else NUMBER if column.is_numeric else CATEGORY
        sources.setdefault(kind if get_encoded_width([column]) else EMPTY, "the run")
        descriptions = [
            f"{description} at {sources[kind]}"
            for kind, description in KIND_DESCRIPTIONS.items()
            if kind in sources
        ]
        if len(descriptions) > 1:
            raise InputError(
                f"Column '{column.name}' holds {', and '.join(descriptions)}. Correct it, or"
                " name it in data.categories.",
                code="column-type-mismatch",
            )


def derive_layout(tables: Tables, columns: Sequence[Column]) -> list[Column]:
    """Return `columns` without the missing-value flags and slots that `tables` does not need.

    The result is never wider than `columns`. A column in use keeps at least one input, since
    clients recognize their rows by the columns in use.
    """
    layout = []
    for column in columns:
        sums = [table[column.name] for table in tables.values()]
        has_gaps = any(client_sums.has_missing_values for client_sums in sums)
        slot_count = min(column.category_count, max(1, len(_count_categories(sums))))
        layout.append(
            replace(
                column,
                has_missing_values=column.has_missing_values and has_gaps,
                category_count=slot_count,
            )
        )
    return layout


def compute_column_statistics(
    tables: Tables, columns: Sequence[Column], before: Weights | None = None
) -> Weights:
    """Compute the mean and scale of each numeric column, and the category in each one-hot slot.

    A numeric column of which no client sends sums gets the scale `DISABLED_SCALE`. Given the
    statistics `before`, a category keeps its slot, or leaves it unused if it is gone.
    """
    means, scales, codes = list[float](), list[float](), list[float]()
    for column in columns:
        sums = [table[column.name] for table in tables.values()]
        if column.is_numeric:
            mean, scale = _compute_mean_and_scale(sums)
            means.append(mean)
            scales.append(scale)
        present = _count_categories(sums)
        if before is None:
            # Ties are broken by code, so that the order of clients and rows plays no part.
            ranked = sorted(present, key=lambda code: (-present[code], code))
            common = sorted(ranked[: column.category_count])
            codes += common + [UNUSED] * (column.category_count - len(common))
        else:
            old_codes = before[CODES][len(codes) :][: column.category_count].tolist()
            codes += [code if code in present else UNUSED for code in old_codes]
    lists = {MEAN: means, SCALE: scales, CODES: codes}
    return {name: torch.tensor(values, dtype=torch.float32) for name, values in lists.items()}


def _compute_mean_and_scale(sums: Sequence[ColumnSums]) -> tuple[float, float]:
    counts, client_means = np.array([[s.count for s in sums], [s.mean for s in sums]])
    if not (value_count := counts.sum()):
        return 0.0, DISABLED_SCALE
    mean = counts @ client_means / value_count
    squares = sum(s.squares for s in sums) + counts @ (client_means - mean) ** 2
    # Below the precision of the inputs, a spread is rounding.
    deviation = np.sqrt(squares / value_count)
    return mean, deviation if deviation > max(1e-7 * abs(mean), 1e-30) else 1.0


def _count_categories(sums: Sequence[ColumnSums]) -> Counter[float]:
    total: Counter[float] = Counter()
    for client_sums in sums:
        total.update({float(code): count for code, count in client_sums.categories.items()})
    return total
