"""The mechanism that limits what a client under secure aggregation sends unmasked."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from fedunlearn.core.errors import QueryDeclinedError
from fedunlearn.federation.client.mechanisms import PrivacyMechanism
from fedunlearn.federation.client.site import Site
from fedunlearn.messages import (
    BudgetQuery,
    ClientMetadata,
    ColumnSums,
    Curvature,
    Diagonals,
    FrozenWeightsQuery,
    MetadataQuery,
    MethodStep,
    NameQuery,
    Query,
    Reply,
    Train,
    Unmask,
)
from fedunlearn.privacy.secure_aggregation.masked_counts import needs_masked_counts, remove_counts
from fedunlearn.storage.client_journal import get_public_key, load_private_key

PLAINTEXT_QUERIES = (NameQuery, FrozenWeightsQuery, MetadataQuery, Unmask, BudgetQuery)
# What the server needs of each client to validate a request, and to know which clients to query.
PLAINTEXT_METADATA_FIELDS = (
    *("same_rows_as", "shape", "integer_inputs", "resizable", "labels", "has_ids", "classes"),
    *("min_samples", "retained", "forget", "forget_in_classes", "held_out", "can_score"),
    *("forget_rows_missing", "unrecorded", "matched_classes", "ids", "unknown_id_hints"),
    *("unknown_count", "rows_per_id", "fields", "targets", "fixed_inputs", "has_custom_step"),
    *("reused_id_count", "missing_trained_count", "too_few_retained_ids", "too_few_ids"),
    *("requested", "unmatched_corrections", "has_masked_counts", "may_have_forget_rows"),
    "extra_columns",
)


@dataclass(frozen=True)
class PlaintextFilter(PrivacyMechanism):
    """Declines an unmasked query unless it is exempt, and removes the sums from its reply.

    Attributes:
        needs_history: Returns whether a step's method needs the clients' separate updates.
    """

    needs_history: Callable[[MethodStep], bool]

    def prepare_site(self, site: Site, query: Query) -> Site:
        """Require that `query` is in `PLAINTEXT_QUERIES`, or that the node's `reveal` covers it."""
        query_type = type(query)
        if query_type is Curvature and site.query_context.forget.everything:
            site.policy.require_reveal("snapshot")
        elif query_type is Train or (isinstance(query, MethodStep) and self.needs_history(query)):
            site.policy.require_reveal("history")
        elif query_type not in PLAINTEXT_QUERIES:
            raise QueryDeclinedError(
                f"It answers {query.kind} under secure aggregation only.", code="plaintext-refused"
            )
        return site

    def postprocess_reply(self, site: Site, query: Query, reply: Reply) -> Reply:
        """Return `reply` without its sums over retained rows. Metadata gains the public key."""
        if isinstance(reply, Diagonals):
            row_count = 0 if needs_masked_counts(site) else reply.samples_passed
            return replace(reply, retain=None, samples_passed=row_count)
        if not isinstance(reply, ClientMetadata):
            return reply
        if isinstance(query, MetadataQuery) and needs_masked_counts(site):
            reply = remove_counts(site, query, reply)
        return ClientMetadata(
            **{name: getattr(reply, name) for name in PLAINTEXT_METADATA_FIELDS},
            columns=get_column_kinds(reply),
            public_key=get_public_key(load_private_key(site.policy.get_journal_path(site.name))),
            reveal=list(site.policy.reveal),
        )


def get_column_kinds(metadata: ClientMetadata) -> dict[str, ColumnSums] | None:
    """Return the columns of `metadata` with their kinds, and without their sums."""
    columns = metadata.columns
    return columns and {name: ColumnSums(kind=sums.kind) for name, sums in columns.items()}
