"""Tells a Ray node its address, which it would otherwise find through public DNS addresses."""

import os

try:
    from ray._private import services

    assert services.node_ip_address_from_perspective
except Exception as error:  # Python would print any other exception, and start Ray unpatched
    raise SystemExit(f"Cannot set the Ray node's address: {error!r}") from error
services.node_ip_address_from_perspective = lambda _: os.environ["NODE_ADDRESS"]
