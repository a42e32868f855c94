"""Ask the clients to countersign a request, and validate what their replies carried."""

import secrets

from fedunlearn.core.countersignatures import (
    Countersignature,
    CountersignatureRequest,
    verify_countersignature,
)
from fedunlearn.core.progress import log
from fedunlearn.federation.server.federation import Federation
from fedunlearn.storage.run_directory import RunDirectory


def request_countersignatures(federation: Federation, directory: RunDirectory) -> Federation:
    """Return a copy of `federation` whose queries ask each client to countersign its reply."""
    request = CountersignatureRequest(
        study=directory.read_manifest().study_id,
        number=len(directory.read_ledger()) + 1,
        nonce=secrets.token_hex(32),
    )
    return federation.with_query_context(countersignature_request=request)


def collect_countersignatures(federation: Federation) -> dict[str, Countersignature]:
    """Return the countersignature of each client's latest reply, without the invalid ones."""
    if (request := federation.query_context.countersignature_request) is None:
        return {}
    valid = {}
    for client, countersignature in sorted(federation.transport.countersignatures.items()):
        try:
            verify_countersignature(
                countersignature,
                study=request.study,
                number=request.number,
                request_id=request.request_id,
                client=client,
            )
        except ValueError as error:
            log.warning("The countersignature of client %s is invalid: %s", client, error)
        else:
            valid[client] = countersignature
    return valid
