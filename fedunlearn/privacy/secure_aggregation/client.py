"""The mechanism of secure aggregation: a client's part in a masked sum."""

import secrets
import sqlite3
from hashlib import sha256

from cryptography.exceptions import InvalidTag

from fedunlearn.core.config.fields import get_type_adapter
from fedunlearn.core.errors import QueryDeclinedError
from fedunlearn.federation.client.mechanisms import PrivacyMechanism
from fedunlearn.federation.client.site import Site
from fedunlearn.messages import (
    Masked,
    Masking,
    Query,
    Reply,
    RetainedStep,
    Seeds,
    Train,
    Unmask,
    Update,
)
from fedunlearn.privacy.secure_aggregation import fixed_point
from fedunlearn.privacy.secure_aggregation.masked_counts import perturb_weight
from fedunlearn.privacy.secure_aggregation.pairing import KEY_BYTES, Pairing
from fedunlearn.storage.client_journal import get_public_key, load_private_key, open_transaction


class SecureAggregation(PrivacyMechanism):
    """Masks the reply to one query, whose hash is `query_digest`.

    The same training with and without one client would differ by exactly that client's update. So
    a positive `variant` makes the client draw secret batches and resample its rows. It applies to
    all training for a request, and to a query that first came in another *setting*: with other
    participants, or in another request. It is the number of this setting among all that the client
    has seen.
    """

    pairing: Pairing

    def __init__(self, masking: Masking, query_digest: bytes) -> None:
        self.masking = masking
        self.query_digest = query_digest

    def prepare_site(self, site: Site, query: Query) -> Site:
        """Check the participants, record the sum in the journal, and set the site's variant."""
        masking, record_info = self.masking, site.query_context.record
        journal_path = site.policy.get_journal_path(site.name)
        private_key = load_private_key(journal_path)
        _require_valid_participants(site, query, masking.public_keys, get_public_key(private_key))
        masking_json = get_type_adapter(Masking).dump_json(masking)
        sum_digest = sha256(self.query_digest + masking_json).digest()
        current_time = record_info.current_time if record_info else 0
        setting = sha256(f"{current_time} {sorted(masking.public_keys)}".encode()).digest()
        is_in_request = record_info is not None and current_time > record_info.request_count
        needs_variant = is_in_request and isinstance(query, Train | RetainedStep)
        with open_transaction(journal_path) as journal:
            row = masking.nonce, self.query_digest, setting, sum_digest
            if not journal.execute("INSERT OR IGNORE INTO sums VALUES (?, ?, ?, ?)", row).rowcount:
                raise QueryDeclinedError(
                    "It has answered this sum before, and uses no mask twice.", code="nonce-reused"
                )
            (first_setting,) = journal.execute(
                "SELECT setting FROM sums WHERE task=? ORDER BY rowid", [self.query_digest]
            ).fetchone()
            if needs_variant or first_setting != setting:
                site.protection.variant = _get_setting_number(journal, setting)
        self.pairing = Pairing(private_key, masking.public_keys, sum_digest)
        return site

    def postprocess_reply(self, site: Site, query: Query, reply: Reply) -> Masked:
        """Return `reply` in fixed point, under a self-mask and the pairwise masks."""
        # Under differential privacy, the weight is a public estimate.
        is_exact_weight = isinstance(query, Train) and not site.query_context.budget
        if self.masking.is_partial and is_exact_weight and isinstance(reply, Update):
            reply = perturb_weight(site, reply)
        layout, vector = fixed_point.encode_reply(reply, query, self.masking)
        seed = secrets.token_bytes(KEY_BYTES)
        vector.add_masks([(seed, 1), *self.pairing.get_masks()])
        return Masked(
            data=vector.to_tensors(), layout=layout, encrypted_seeds=self.pairing.encrypt_seed(seed)
        )


def handle_unmask(site: Site, query: Unmask) -> Seeds:
    """Return the self-mask seeds of a sum that all answered, and that was not since restarted."""
    journal_path = site.policy.get_journal_path(site.name)
    with open_transaction(journal_path) as journal:
        row = journal.execute(
            "SELECT context FROM sums AS this WHERE nonce=? AND NOT EXISTS (SELECT 1 FROM sums"
            " WHERE task=this.task AND setting!=this.setting AND rowid>this.rowid)",
            [query.nonce],
        ).fetchone()
    if row is None:
        raise QueryDeclinedError(
            "It took no part in this sum, or the sum was given up.", code="unknown-sum"
        )
    try:
        pairing = Pairing(load_private_key(journal_path), query.public_keys, row[0])
        seeds = pairing.decrypt_seeds(query.encrypted_seeds)
    except InvalidTag, ValueError:
        raise QueryDeclinedError(
            "Not every client has answered this very sum, so it stays masked.",
            code="incomplete-sum",
        ) from None
    return Seeds(seeds=[seed.hex() for seed in seeds])


def _get_setting_number(journal: sqlite3.Connection, setting: bytes) -> int:
    """Return the number of `setting`, from 1, in the order of the settings' first use."""
    settings = journal.execute("SELECT setting FROM sums GROUP BY setting ORDER BY min(rowid)")
    return 1 + list(settings).index((setting,))


def _require_valid_participants(
    site: Site, query: Query, public_keys: list[str], client_key: str
) -> None:
    policy = site.policy
    if client_key not in public_keys or len(set(public_keys)) < len(public_keys):
        raise QueryDeclinedError(
            "The public keys of the sum lack its key, or have a duplicate.",
            code="invalid-participant-keys",
        )
    if policy.peers and (unknown_keys := set(public_keys) - {client_key, *policy.peers}):
        raise QueryDeclinedError(
            f"The key {min(unknown_keys)} is not among the peers that its operator accepts.",
            code="unknown-peer",
        )
    if len(public_keys) == 1 and not (query.for_target_clients and len(site.forget)):
        policy.require_reveal("alone")
