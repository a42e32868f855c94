"""nginx as a reverse proxy for the SuperLink. It forwards only the routes of a SuperNode."""

import shutil
import socket
from ipaddress import ip_address

from fedunlearn.core.errors import InputError
from fedunlearn.runtime.deployment.access_control import FLEET_PATHS
from fedunlearn.runtime.deployment.registry import (
    SERVER_CERTIFICATE_FILE,
    SERVER_KEY_FILE,
    Deployment,
    split_address,
)

NGINX_CONFIG_TEMPLATE = """daemon off;
pid nginx.pid;
error_log stderr;
events {{ worker_connections 4096; }}
http {{
    access_log off;
    server_tokens off;
    # Bodies pass straight through, so that no weights are ever written to disk.
    proxy_buffering off;
    proxy_request_buffering off;
    proxy_max_temp_file_size 0;
    client_max_body_size 64m;
    proxy_http_version 1.1;
    proxy_set_header Connection "";
{temp_paths}
    upstream link {{ server {link}; keepalive 32; keepalive_timeout 2s; }}
    server {{
        listen {listen} ssl;
        ssl_protocols TLSv1.3;
        ssl_certificate {certificate};
        ssl_certificate_key {key};
{routes}
        location / {{ return 403; }}
    }}
}}
"""


def configure_nginx(deployment: Deployment, listen_address: str | None) -> list[str]:
    """Write nginx's config, and return the command that starts it."""
    program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if program is None:
        raise InputError(
            "A deployment needs nginx, which forwards the clients' requests to the SuperLink."
            " Install it, for example with: apt install nginx",
            code="nginx-required",
        )
    registry, directory = deployment.read_registry(), deployment.coordinator_directory
    if listen_address is None:
        _require_reachable(*split_address(registry.address))
    listen_address = listen_address or registry.address
    split_address(listen_address)
    route = "        location = {0} {{ proxy_pass https://link{0}; }}"
    modules = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    config = NGINX_CONFIG_TEMPLATE.format(
        listen=listen_address,
        link=registry.superlink_address,
        certificate=SERVER_CERTIFICATE_FILE,
        key=SERVER_KEY_FILE,
        temp_paths="\n".join(f"    {module}_temp_path unused;" for module in modules),
        routes="\n".join(map(route.format, FLEET_PATHS)),
    )
    (directory / "nginx.conf").write_text(config)
    return [program, "-p", str(directory), "-c", "nginx.conf"]


def _require_reachable(host: str, port: int) -> None:
    """Reject a host name that resolves only to loopback, as Debian's 127.0.1.1 does."""
    hint = f"Set the address to bind, for example: --listen 0.0.0.0:{port}"
    try:
        addresses = {str(entry[4][0]) for entry in socket.getaddrinfo(host.strip("[]"), port)}
    except socket.gaierror:
        raise InputError(
            f"The host name {host} cannot be resolved. {hint}", code="unresolvable-host"
        ) from None
    is_explicit_loopback = host.strip("[]") in (*addresses, "localhost")
    if not is_explicit_loopback and all(ip_address(address).is_loopback for address in addresses):
        raise InputError(
            f"{host} resolves to {min(addresses)}, which other machines cannot reach. {hint}",
            code="loopback-host",
        )
