"""The notes that state what differential privacy proves about the rows of a request."""

import math
from collections.abc import Mapping

from fedunlearn.core.requests import Request
from fedunlearn.privacy.differential_privacy.accounting import compute_group_privacy

LIMITATIONS_NOTE = (
    "ε does not cover the form of the data, a client's errors or how long it took, or the request"
    " itself: that its ids exist, how many rows they have, and, for a file without ids, the"
    " digests of those rows in the ledger."
)


def has_client_or_class(request: Request) -> bool:
    """Return whether `request` names a client or a class. ε bounds single rows only."""
    return bool(request.clients or request.classes)


def describe_guarantee(
    request: Request,
    retrained: bool,
    spent_epsilon: Mapping[str, float],
    row_delta: float,
    rows_per_id: Mapping[str, int],
    rows_per_subject: int = 0,
) -> list[str]:
    """Return the notes on what ε bounds, with the group privacy of each client's forgotten ids."""
    notes = []
    if retrained:
        notes.append(
            "The new model was trained without these rows. ε bounds what the earlier models, and"
            " all else that the clients sent, can tell of any one of them."
        )
    elif has_client_or_class(request):
        notes.append(
            "ε holds for each row alone. It does not show that a client or a class as a whole has"
            " left the model."
        )
    groups = [
        (f"id at {client}", spent_epsilon[client], max(1, rows_per_id.get(client, 1)))
        for client in request.samples
    ]
    if rows_per_subject:  # each row is at one client, so the largest ε bounds every row
        groups.append(
            ("subject at the available clients", max(spent_epsilon.values()), rows_per_subject)
        )
    for owner, row_epsilon, row_count in groups:
        epsilon, delta = compute_group_privacy(row_epsilon, row_delta, row_count)
        size = "has one row" if row_count == 1 else f"has up to {row_count} rows"
        bound = f"Each forgotten {owner} {size}, which gives ε={epsilon:.2f} and δ={delta:.2g}."
        notes.append(
            f"{bound} That proves nothing."
            if delta >= 1
            else f"{bound} Whatever anyone concludes from the models, it is at most"
            f" {math.exp(epsilon):.3g} times as likely as if that id had never been there, plus δ."
            " That holds for each id alone, and not for all of them together."
        )
    return [*notes, LIMITATIONS_NOTE]
