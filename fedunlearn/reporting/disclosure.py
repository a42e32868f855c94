"""Descriptions of what the coordinator saw. A reply or query without one is shown by its name."""

import re
from collections import defaultdict

from fedunlearn.core.results import Disclosure

FIELD_PREFIX = r"^(statistics|tallies)\."  # the second is in ledgers of earlier releases
METADATA_DESCRIPTION = (
    "its name, the shape of a row, its columns and their kinds, its labels, its numbers of"
    " training, holdout and requested rows, of new rows under forgotten ids and of trained rows"
    " that were deleted or edited, and which requested ids and classes it has or lost"
)
MASKED_METADATA_DESCRIPTION = (
    "its name, the shape of a row, its columns and their kinds, its labels, and whether it meets"
    " the minimum counts, but neither its exact row counts nor which subject ids it has"
)
REPLY_DESCRIPTIONS = {
    "ClientSummary": f"{METADATA_DESCRIPTION}, its row counts by class and its table's statistics",
    "Update": "its models, and their mean losses",
    "Diagonals": "its curvature",
    "NewtonSums": "its sums of losses, gradients and Hessians",
    "Certificate": "its counts of correct predictions, its losses and its gradient",
    "CategoryNames": "the names of its common categories",
    "Factors": "its Kronecker factors",
    "Counts": "its counts of rows that keep their class",
    "Tallies": "its counts of correct predictions, and its losses",
}
PRIVATE_REPLY_DESCRIPTIONS = {
    "ClientSummary": (
        "its name, the shape of a row, its columns and their kinds, a noisy count of its rows,"
        " which requested ids it has, and the most rows of one of them"
    ),
    "Update": "its models, with their noise",
}
QUERY_DESCRIPTIONS = {
    "Pool": "Counts by class and a table's statistics",
    "CategoryNamesQuery": "The names of categories",
    "Train": "Training",
    "Curvature": "Curvature",
    "Factorise": "Kronecker factors",
    "NewtonStep": "Newton's method",
    "Certify": "The checks and the certificate",
    "Evaluate": "The checks",
    "MethodStep": "The method's own step",
    "ForgetStep": "The method's step on forget rows",
    "RetainedStep": "The method's step on retained rows",
    "SalsaStep": "SALSA's step",
    "SalsaCount": "SALSA's counts",
}


def describe_disclosure_by_client(
    disclosure: Disclosure, is_private: bool, has_subject_ids: bool
) -> dict[str, list[str]]:
    """Return each description of plaintext replies, with the clients that it applies to."""
    descriptions = REPLY_DESCRIPTIONS | (PRIVATE_REPLY_DESCRIPTIONS if is_private else {})
    if disclosure.secure and has_subject_ids:
        descriptions["ClientSummary"] = MASKED_METADATA_DESCRIPTION
    elif disclosure.secure and not is_private:
        descriptions["ClientSummary"] = METADATA_DESCRIPTION
    clients_by_description = defaultdict(list)
    for client, replies in disclosure.unmasked.items():
        clients_by_description[
            "; ".join(descriptions.get(reply, reply) for reply in replies)
        ].append(client)
    return clients_by_description


def describe_single_contributor_sums(disclosure: Disclosure) -> dict[str, str]:
    """Return, for each query, the fields whose masked sum had a single contributor."""
    return {
        QUERY_DESCRIPTIONS.get(query, query): ", ".join(
            re.sub(FIELD_PREFIX, "", name).replace("_", " ").replace(".", ": ") for name in names
        )
        for query, names in disclosure.one_contributor.items()
    }
