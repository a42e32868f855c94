"""The keys that two clients share for one sum: X25519, then HKDF."""

from collections.abc import Sequence

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedunlearn.storage.client_journal import get_public_key

KEY_BYTES = 32
NONCE_BYTES = 12


class Pairing:
    """One client's shared secrets with each of `public_keys`, which include its own.

    `sum_digest` is a hash of all that defines the sum. Clients that received different queries
    derive different masks, and their total is noise.
    """

    def __init__(
        self, private_key: X25519PrivateKey, public_keys: Sequence[str], sum_digest: bytes
    ) -> None:
        self.client_index = public_keys.index(get_public_key(private_key))
        # The first half of each secret keys the mask, and the second half encrypts a seed.
        self.shared_secrets = [
            HKDF(SHA256(), 2 * KEY_BYTES, None, b"fedunlearn sum" + sum_digest).derive(
                private_key.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(key)))
            )
            for key in public_keys
        ]

    def get_masks(self) -> list[tuple[bytes, int]]:
        """Return the key and sign of each pairwise mask. The peer uses the opposite sign."""
        return [
            (secret[:KEY_BYTES], 1 if index > self.client_index else -1)
            for index, secret in enumerate(self.shared_secrets)
            if index != self.client_index
        ]

    def encrypt_seed(self, seed: bytes) -> list[str]:
        """Return the `seed` of this client's self-mask, encrypted for each client in turn."""
        nonce = self.client_index.to_bytes(NONCE_BYTES)
        return [
            AESGCM(secret[KEY_BYTES:]).encrypt(nonce, seed, None).hex()
            for secret in self.shared_secrets
        ]

    def decrypt_seeds(self, encrypted_seeds: Sequence[str]) -> list[bytes]:
        """Return every client's seed. Raise InvalidTag if one was encrypted for another sum."""
        pairs = zip(self.shared_secrets, encrypted_seeds, strict=True)
        return [
            AESGCM(secret[KEY_BYTES:]).decrypt(
                index.to_bytes(NONCE_BYTES), bytes.fromhex(ciphertext), None
            )
            for index, (secret, ciphertext) in enumerate(pairs)
        ]
