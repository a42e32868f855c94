"""The countersignature that a real client attaches to each reply during a request."""

import json

from securesystemslib.signer import CryptoSigner

from fedunlearn.core.config.fields import dump_record
from fedunlearn.core.countersignatures import Countersignature, create_countersignature
from fedunlearn.core.progress import log
from fedunlearn.core.signing import read_or_create_signer
from fedunlearn.federation.client.policy import ClientPolicy
from fedunlearn.messages import QueryContext


def load_client_signer(policy: ClientPolicy) -> CryptoSigner:
    """Return a real client's signing key, and generate it with its public key on first use."""
    path = policy.get_journal_path("").with_suffix(".signing-key")
    return read_or_create_signer(path, path.with_suffix(".verifying-key"))


def countersign_query(
    client: str, query_context: QueryContext, policy: ClientPolicy
) -> Countersignature | None:
    """Sign the exclusions under which `client` has answered, if the query is part of a request.

    A simulated client signs nothing, since the server holds its state.
    """
    if policy.simulated or query_context.countersignature_request is None:
        return None
    try:
        signer = load_client_signer(policy)
    except (OSError, ValueError) as error:  # a damaged key must not block a request
        log.warning("Not countersigning, since the signing key cannot be used: %s", error)
        return None
    exclusions = _serialize_exclusions(query_context)
    return create_countersignature(
        query_context.countersignature_request, client, exclusions, signer
    )


def _serialize_exclusions(query_context: QueryContext) -> bytes:
    """Return the union of the committed requests and the current one, as canonical JSON."""
    forgotten, forget = dump_record(query_context.forgotten), dump_record(query_context.forget)
    union = {
        key: sorted({*value, *forget[key]}) if isinstance(value, list) else value or forget[key]
        for key, value in forgotten.items()
    }
    return json.dumps(union, sort_keys=True).encode()
