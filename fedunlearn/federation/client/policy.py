"""What a client's operator decides and the server cannot: minimum counts, code, device, state."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple, Self

from fedunlearn.core.config.fields import build_record
from fedunlearn.core.config.schema import ModelSpec, PrivacyConfig
from fedunlearn.core.errors import QueryDeclinedError
from fedunlearn.messages import QueryContext


class BudgetCap(NamedTuple):
    """The limit on a client's privacy loss in all runs together."""

    epsilon: float
    delta: float


@dataclass(frozen=True, kw_only=True)
class ClientPolicy:
    """The settings that a client enforces, whatever the server sends."""

    privacy: PrivacyConfig
    device: str
    state_directory: Path
    node_identity: str | None = None  # among the nodes that share that directory; None if simulated
    allowed_functions: Collection[str] = ()  # the import paths that the server may name
    secure: bool = False  # it masks its sums, and sends none in plaintext
    reveal: Collection[str] = ()  # the exceptions to `secure`
    peers: Collection[str] = ()  # if any, the only public keys that it shares a sum with
    budget_cap: BudgetCap | None = None  # with one, it takes part in private runs only

    @classmethod
    def for_simulation(cls, query_context: QueryContext) -> Self:
        """Return the policy of a simulated client, which takes all settings from the server."""
        policy = cls(
            privacy=query_context.privacy,
            device=query_context.device,
            state_directory=Path(query_context.state_directory),
        )
        return policy.apply_server_privacy(query_context.privacy)

    @classmethod
    def from_node_config(
        cls, config: Mapping[str, Any], allowed_functions: Collection[str] = ()
    ) -> Self:
        """Return the policy in a node's `config`, which also permits `allowed_functions`."""
        defaults = PrivacyConfig()
        flower_home = os.environ.get("FLWR_HOME", "~/.flwr")
        limits = build_record(
            PrivacyConfig,
            {
                "epsilon": config.get("epsilon") or None,
                "delta": config.get("delta", defaults.delta),
            },
        )
        identity = [config.get(key) for key in ("name", "partition-id", "data", "function")]
        return cls(
            privacy=PrivacyConfig(
                min_samples=int(config.get("min-samples", defaults.min_samples)),
                min_scored=int(config.get("min-scored", defaults.min_scored)),
                log_errors=bool(config.get("log-errors", defaults.log_errors)),
                id_hints=False,
            ),
            device=str(config.get("device", "auto")),
            state_directory=Path(config.get("state", f"{flower_home}/fedunlearn")).expanduser(),
            node_identity="" if "state" in config else str(identity),
            allowed_functions=[*allowed_functions, *parse_list(config.get("allow", ""))],
            secure=parse_flag(config, "secure"),
            reveal=parse_list(config.get("reveal", "")),
            peers=parse_list(config.get("peers", "")),
            budget_cap=BudgetCap(limits.epsilon, limits.delta) if limits.epsilon else None,
        )

    def apply_server_privacy(self, server_privacy: PrivacyConfig) -> Self:
        """Turn secure aggregation on if the server asks for it. The server cannot turn it off."""
        if self.secure or not server_privacy.secure:
            return self
        return replace(self, secure=True, reveal=server_privacy.reveal)

    @property
    def simulated(self) -> bool:
        """Return whether the client is part of a simulation."""
        return self.node_identity is None

    def get_record_path(self, record_key: str) -> Path:
        """Return the path of the training record with `record_key`."""
        return self.state_directory / f"{record_key}.rows"

    def get_frozen_weights_path(self, weights_hash: str) -> Path:
        """Return the path of the frozen weights with `weights_hash`."""
        return self.state_directory / f"{weights_hash}.frozen"

    def get_audit_path(self, client_name: str) -> Path:
        """Return the path of the row set audit. All runs share it, so none gets a second answer."""
        identity = client_name if self.node_identity is None else self.node_identity
        return self.state_directory / f"{sha256(identity.encode()).hexdigest()[:16]}.answers"

    def get_journal_path(self, client_name: str) -> Path:
        """Return the path of the journal, which all runs share too."""
        return self.get_audit_path(client_name).with_suffix(".journal")

    def require_reveal(self, exception_name: str) -> None:
        """Raise QueryDeclinedError if `secure` is set and `reveal` lacks `exception_name`."""
        if self.secure and exception_name not in self.reveal:
            raise QueryDeclinedError(
                f"It masks its sums, and its operator has not added {exception_name} to the node's"
                " reveal.",
                code="consent-required",
            )

    def require_min_samples(self, sample_count: int, sum_count: int = 1) -> None:
        """Raise QueryDeclinedError unless `sample_count` suffices for `sum_count` disjoint sums."""
        if sample_count < sum_count * self.privacy.min_samples:
            raise QueryDeclinedError(
                f"Its sample count is below privacy.min_samples={self.privacy.min_samples}.",
                code="below-min-samples",
            )

    def require_allowed(self, import_path: str | None) -> None:
        """Raise QueryDeclinedError unless the server may name `import_path`."""
        if import_path and not self.simulated and import_path not in self.allowed_functions:
            raise QueryDeclinedError(
                f"Its operator has not allowed {import_path}. Add it to the node's allow.",
                code="function-not-allowed",
            )

    def restrict_model_spec(self, spec: ModelSpec) -> ModelSpec:
        """Require that `spec.target` is allowed, and on a real client drop its search path."""
        self.require_allowed(spec.target)
        return spec if self.simulated else replace(spec, search_path=None)


def parse_flag(config: Mapping[str, Any], key: str) -> bool:
    """Return True unless `key` is missing, false or 0, so that a typo does not disable privacy."""
    return str(config.get(key, False)).lower() not in ("false", "0")


def parse_list(value: object) -> list[str]:
    """Return the items of a tuple, or of comma-separated text: Flower's config has no lists."""
    if isinstance(value, tuple):
        return list(value)
    return [item.strip() for item in str(value).split(",") if item.strip()]
