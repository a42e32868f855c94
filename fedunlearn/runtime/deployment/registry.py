"""A deployment's directory: the coordinator's secrets, the key registry, and the bundles."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import asdict, field
from pathlib import Path
from typing import Any

from fedunlearn.core import atomic
from fedunlearn.core.config.fields import define_record
from fedunlearn.core.config.schema import MAX_CLIENT_COUNT
from fedunlearn.core.errors import InputError, build_unknown_name_error
from fedunlearn.runtime.deployment import bundle, credentials

REGISTRY_FILE, EXECUTOR_SECRET_FILE = "deployment.json", "executor.secret"
SERVER_CERTIFICATE_FILE, SERVER_KEY_FILE = "server.pem", "server.key"
ADDRESS_PATTERN = re.compile(r"([A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9A-Fa-f:]+\]):([0-9]{1,5})")


@define_record
class ClientRegistry:
    """The contents of `deployment.json`. The field names are its keys."""

    address: str  # HOST:PORT that clients connect to
    link_port: int  # the SuperLink's port on loopback
    clients: dict[str, str] = field(default_factory=dict)  # public keys, by name

    @property
    def superlink_address(self) -> str:
        """The loopback address of the SuperLink."""
        return f"127.0.0.1:{self.link_port}"

    @property
    def is_local(self) -> bool:
        """Whether clients connect directly to the SuperLink, without nginx."""
        return self.address == self.superlink_address


class Deployment:
    """The files of a deployment on the coordinator's machine."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        self.coordinator_directory = self.path / "coordinator"
        self.bundles_directory = self.path / "bundles"
        self.registry_path = self.coordinator_directory / REGISTRY_FILE
        self.lock_path = self.coordinator_directory / ".lock"

    @property
    def exists(self) -> bool:
        """Whether the directory contains a registry."""
        return self.registry_path.exists()

    def read_registry(self) -> ClientRegistry:
        """Read the registry from disk, since another command may have changed it."""
        if not self.exists:
            raise InputError(
                f"{self.path} contains no deployment. Create one with 'fedunlearn deploy local' or"
                " 'fedunlearn deploy prepare', or set its directory.",
                code="deployment-not-found",
            )
        try:
            return ClientRegistry(**json.loads(self.registry_path.read_text(encoding="utf-8")))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{self.registry_path} is damaged.", code="damaged-registry"
            ) from error

    def read_ca_certificate(self) -> bytes:
        """Return the certificate of the CA that signed the SuperLink's certificate."""
        return (self.coordinator_directory / bundle.CA_CERTIFICATE_FILE).read_bytes()

    def create_coordinator(self, address: str, link_port: int) -> None:
        """Create the certificates, the executor's secret and an empty registry."""
        host, _ = split_address(address)
        split_address(f"link:{link_port}")
        if self.coordinator_directory.exists():
            raise InputError(
                f"{self.coordinator_directory} exists, but is not a deployment. Use another --dir.",
                code="directory-not-empty",
            )
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        self.coordinator_directory.mkdir(0o700)
        contents = [
            *credentials.generate_certificates(host.strip("[]")),
            secrets.token_hex(32).encode(),
        ]
        file_names = (
            bundle.CA_CERTIFICATE_FILE,
            SERVER_CERTIFICATE_FILE,
            SERVER_KEY_FILE,
            EXECUTOR_SECRET_FILE,
        )
        for name, content in zip(file_names, contents, strict=True):
            credentials.write_private_file(self.coordinator_directory / name, content)
        self._write_registry(ClientRegistry(address=address, link_port=link_port))

    def add_clients(self, clients: Mapping[str, Mapping[str, Any]]) -> None:
        """Create a key and a bundle for each client name, with its initial `node.toml` values."""
        registry = self.read_registry()
        validate_client_names([*registry.clients, *clients])
        self.bundles_directory.mkdir(0o700, exist_ok=True)
        ca_certificate = self.read_ca_certificate()
        for name in clients:
            if (self.bundles_directory / name).exists():
                raise InputError(
                    f"{self.bundles_directory / name} already exists. Move or delete it.",
                    code="bundle-exists",
                )
        for name, settings in clients.items():
            node_key, registry.clients[name] = credentials.generate_node_key()
            node_settings = {"server": registry.address, **settings}
            bundle.write_bundle(
                self.bundles_directory / name, ca_certificate, node_key, node_settings
            )
            self._write_registry(registry)

    def remove_client(self, name: str) -> None:
        """Remove a client's key from the registry."""
        registry = self.read_registry()
        if registry.clients.pop(name, None) is None:
            raise build_unknown_name_error("client", name, registry.clients)
        self._write_registry(registry)

    def _write_registry(self, registry: ClientRegistry) -> None:
        atomic.write_file(self.registry_path, json.dumps(asdict(registry), indent=1).encode())


def split_address(address: str) -> tuple[str, int]:
    """Split `HOST:PORT`, or raise `InputError` if the address is invalid."""
    if not (match := ADDRESS_PATTERN.fullmatch(address)) or not 0 < int(match[2]) < 2**16:
        raise InputError(
            f"'{address}' is not a HOST:PORT address, such as coordinator.example.org:9092.",
            code="invalid-address",
        )
    return match[1], int(match[2])


def validate_client_names(names: Sequence[str]) -> None:
    """Reject client names that are not valid and distinct directory names on every system."""
    if len(names) > MAX_CLIENT_COUNT:
        raise InputError(
            f"{len(names)} clients exceed the limit of {MAX_CLIENT_COUNT}.", code="too-many-clients"
        )
    folded_names = set()
    for name in names:
        if not re.fullmatch(r"[^./\\\s][^/\\]{0,99}", name) or not name.isprintable():
            raise InputError(
                f"{name!r} is not a valid client name. Use up to 100 characters, with no slash, and"
                " begin with neither a dot nor a space.",
                code="invalid-client-name",
            )
        if name.casefold() in folded_names:
            raise InputError(
                f"A client named '{name}' already exists.", code="duplicate-client-name"
            )
        folded_names.add(name.casefold())
