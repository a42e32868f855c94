"""A client's bundle: the directory with its private key, the CA certificate and `node.toml`."""

import json
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, field
from pathlib import Path
from typing import Annotated, Any

from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_ssh_private_key
from pydantic import Field

from fedunlearn.core.config.fields import Count, build_record, define_record
from fedunlearn.core.config.schema import (
    DataConfig,
    Delta,
    Encoding,
    PrivacyConfig,
    PublicKey,
    Reveal,
)
from fedunlearn.core.errors import InputError
from fedunlearn.runtime.deployment.credentials import write_private_file

SETTINGS_FILE, START_SCRIPT_FILE = "node.toml", "start.sh"
CA_CERTIFICATE_FILE, NODE_KEY_FILE = "ca.crt", "node.key"
START_SCRIPT = '#!/bin/sh\nexec fedunlearn deploy join "$(dirname "$0")" "$@"\n'
SETTING_COMMENTS = {
    "server": "Start this client with ./start.sh, where fedunlearn is installed.",
    "data": "An .npz file, a table, or a directory of images. It never leaves this machine.",
    "function": "Or package.module.function, which returns a Dataset.",
    "label": "The roles of a table's columns, or the keys of a Dataset's items.",
    "encoding": "Of a CSV file, such as cp1252.",
    "date_format": "Such as %d/%m/%Y, for dates that can be read in two ways.",
    "image_range": "The values of black and white, for images of floats or signed integers.",
    "device": "auto, cpu, cuda or cuda:N. With threads = 0, PyTorch chooses the thread count.",
    "min_samples": "The minimum sample count for a per-parameter result, and for a count.",
    "allow": "Installed functions that the coordinator may name as a model or as a method.",
    "secure": "Mask every sum, and refuse to send one in plaintext.",
    "reveal": "Replies that may still be sent unmasked: snapshot, history, alone.",
    "peers": "If set, the only clients to aggregate with: the key in each one's state/*.pub.",
    "epsilon": "Above 0: require differential privacy, and spend at most this in all runs.",
}


@define_record
class NodeSettings:
    """The contents of `node.toml`. The field names are its keys."""

    server: str
    data: str = ""
    function: str = ""
    label: str | list[str] = DataConfig.label
    id: str = ""
    input: str | list[str] = ""
    categories: list[str] = field(default_factory=list)
    ignore: list[str] = field(default_factory=list)
    encoding: Encoding = DataConfig.encoding
    date_format: str = ""
    image_range: list[float] = field(default_factory=list)
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    threads: Annotated[int, Field(ge=0)] = 0
    min_samples: Count = PrivacyConfig.min_samples
    min_scored: Count = PrivacyConfig.min_scored
    log_errors: bool = PrivacyConfig.log_errors
    allow: list[str] = field(default_factory=list)
    secure: bool = False  # if the file omits the key; a new bundle sets it to true
    reveal: list[Reveal] = field(default_factory=list)
    peers: list[PublicKey] = field(default_factory=list)
    epsilon: Annotated[float, Field(ge=0, le=1000)] = 0.0
    delta: Delta = PrivacyConfig.delta

    def to_node_config(self) -> dict[str, Any]:
        """Return the settings as the Flower node config that `node_rows` reads."""
        values = {
            key.replace("_", "-"): value for key, value in asdict(self).items() if value != ""
        }
        return {
            key: tuple(value) if isinstance(value, list) else value for key, value in values.items()
        }


def write_bundle(
    directory: Path, ca_certificate: bytes, node_key: bytes, settings: Mapping[str, Any]
) -> None:
    """Create a bundle in `directory`. Secure aggregation is on unless `settings` disable it."""
    directory.mkdir(0o700)
    for name, content in ((CA_CERTIFICATE_FILE, ca_certificate), (NODE_KEY_FILE, node_key)):
        write_private_file(directory / name, content)
    write_private_file(directory / START_SCRIPT_FILE, START_SCRIPT.encode(), 0o700)
    write_settings(directory, build_record(NodeSettings, {"secure": True, **settings}))


def write_settings(directory: Path, settings: NodeSettings) -> None:
    """Write `settings` to the bundle's `node.toml`, with comments for the operator."""
    lines = []
    for key, value in asdict(settings).items():
        if key in SETTING_COMMENTS:
            lines.append(f"\n# {SETTING_COMMENTS[key]}")
        lines.append(f"{key} = {json.dumps(value, ensure_ascii=False)}")  # also valid TOML
    (directory / SETTINGS_FILE).write_text("\n".join(lines).lstrip() + "\n", encoding="utf-8")


def read_settings_file(directory: Path) -> dict[str, Any]:
    """Return the values in a bundle's `node.toml`, without validating them."""
    try:
        return tomllib.loads((directory / SETTINGS_FILE).read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(
            f"{directory / SETTINGS_FILE} is not valid TOML in UTF-8: {error}", code="invalid-toml"
        ) from error


def read_settings(directory: Path, overrides: Mapping[str, Any]) -> NodeSettings:
    """Read and validate a bundle's settings. A relative `data` is relative to the bundle."""
    for name in (SETTINGS_FILE, CA_CERTIFICATE_FILE, NODE_KEY_FILE):
        if not (directory / name).is_file():
            raise InputError(
                f"{directory} is not a client's bundle: it has no {name}.", code="not-a-bundle"
            )
    values = read_settings_file(directory) | dict(overrides)
    settings = build_record(NodeSettings, values, SETTINGS_FILE)
    if bool(settings.data) == bool(settings.function):
        raise InputError(
            f"Set either data or function in {directory / SETTINGS_FILE}, or add --data FILE.",
            code="data-source-required",
        )
    if settings.data:
        settings.data = str((directory / Path(settings.data).expanduser()).absolute())
        if not Path(settings.data).exists():
            raise InputError(f"data={settings.data} does not exist.", code="invalid-data-path")
    return settings


def read_credentials(directory: Path) -> tuple[bytes, bytes]:
    """Return the CA certificate and the client's private key."""
    ca_certificate, node_key = (
        (directory / name).read_bytes() for name in (CA_CERTIFICATE_FILE, NODE_KEY_FILE)
    )
    try:
        x509.load_pem_x509_certificate(ca_certificate)
        load_ssh_private_key(node_key, None)
    except ValueError as error:
        raise InputError(
            f"{CA_CERTIFICATE_FILE} or {NODE_KEY_FILE} in {directory} is damaged.",
            code="damaged-credentials",
        ) from error
    return ca_certificate, node_key
