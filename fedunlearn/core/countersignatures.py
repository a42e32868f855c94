"""A client's signed statement that it left a request's rows out of training.

The statement is computed from the query alone, and never from the client's rows. So it reveals
neither whether the client had any of the rows, nor anything that a privacy mechanism protects.
"""

import hmac
from hashlib import sha256
from typing import Annotated

from pydantic import Field
from securesystemslib.signer import CryptoSigner

from fedunlearn.core import signing
from fedunlearn.core.config.fields import Count, define_record

HexDigest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
MAX_TEXT_LENGTH = 4096


@define_record
class CountersignatureRequest:
    """Identifies the request that a query belongs to."""

    study: Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
    number: Count  # of the first ledger entry of the batch
    nonce: HexDigest  # keys the digest of the exclusions; a receipt has only its hash

    @property
    def request_id(self) -> str:
        """The public identifier of this attempt at the request."""
        return sha256(self.nonce.encode()).hexdigest()


@define_record
class Countersignature:
    """A client's public key as PEM, its digest of the exclusions, and its DSSE envelope."""

    public_key: Annotated[str, Field(max_length=MAX_TEXT_LENGTH)]
    exclusions_digest: HexDigest
    envelope: Annotated[str, Field(max_length=MAX_TEXT_LENGTH)]


def create_countersignature(
    request: CountersignatureRequest, client: str, exclusions: bytes, signer: CryptoSigner
) -> Countersignature:
    """Sign that `client` trains without the rows that the serialized `exclusions` select."""
    digest = hmac.new(request.nonce.encode(), f"{client}\n".encode() + exclusions, sha256)
    statement = _build_statement(
        request.study, request.number, request.request_id, client, digest.hexdigest()
    )
    return Countersignature(
        public_key=signing.format_public_key(signer),
        exclusions_digest=digest.hexdigest(),
        envelope=signing.sign_statement(statement, signer).decode(),
    )


def verify_countersignature(
    countersignature: Countersignature, *, study: str, number: int, request_id: str, client: str
) -> str:
    """Return the signer's key id. Raise ValueError unless it signed exactly this statement."""
    keys = signing.parse_public_keys(countersignature.public_key)
    statement, key_id = signing.verify_envelope(countersignature.envelope.encode(), keys)
    digest = countersignature.exclusions_digest
    if statement != _build_statement(study, number, request_id, client, digest):
        raise signing.SignatureError("is for another request or client")
    return key_id


def _build_statement(
    study: str, number: int, request_id: str, client: str, exclusions_digest: str
) -> signing.Statement:
    predicate = {
        "study": study,
        "number": number,
        "client": client,
        "excluded_from_training": exclusions_digest,
    }
    return signing.build_statement(signing.COUNTERSIGNATURE, "request", request_id, predicate)
