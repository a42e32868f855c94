"""The `deploy` command. Each action's docstring is its `--help` text."""

import argparse
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from unicodedata import normalize

from filelock import FileLock, Timeout

from fedunlearn.core.config.command_settings import EngineConfig
from fedunlearn.core.errors import InputError
from fedunlearn.runtime.deployment.processes import handle_stop_signals
from fedunlearn.runtime.deployment.registry import Deployment, split_address, validate_client_names

EXAMPLES = """examples:
  fedunlearn deploy local data=digits partition.clients=3
  fedunlearn deploy prepare north south east --address coordinator.example.org:9092
  fedunlearn deploy serve
  fedunlearn deploy join bundles/north --data /srv/patients.csv
  fedunlearn deploy revoke north
"""
DIR_HELP = "the deployment's directory (default: %(default)s)"
ALLOW_HELP = "a custom model or method that clients may run"
notify = partial(print, flush=True)


def run_deploy(argv: Sequence[str]) -> int:
    """Run the action that `argv` names, and return the exit code."""
    arguments = build_parser().parse_args(argv or ["--help"])

    with handle_stop_signals():
        arguments.action(arguments)
    return 0


def build_parser() -> argparse.ArgumentParser:
    """Build the parser for `fedunlearn deploy`."""
    parser = argparse.ArgumentParser(
        "fedunlearn deploy",
        description="Manage a SuperLink and one SuperNode per client, for engine=superlink.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    def add_action(
        name: str, action: Callable[[argparse.Namespace], None]
    ) -> argparse.ArgumentParser:
        subparser = actions.add_parser(name, help=action.__doc__, description=action.__doc__)
        subparser.set_defaults(action=action)
        return subparser

    local, prepare = add_action("local", _run_local), add_action("prepare", _run_prepare)
    serve, revoke, join = (
        add_action("serve", _run_serve),
        add_action("revoke", _run_revoke),
        add_action("join", _run_join),
    )
    for subparser in (local, prepare, serve, revoke):
        subparser.add_argument("--dir", type=Path, default=EngineConfig.deployment, help=DIR_HELP)
    for subparser in (local, prepare):
        subparser.add_argument(
            "--allow", action="append", default=[], metavar="FUNCTION", help=ALLOW_HELP
        )
    local.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="data settings, as for train"
    )
    prepare.add_argument("names", nargs="+", metavar="NAME", help="the names of the new clients")
    prepare.add_argument(
        "--address", metavar="HOST:PORT", help="the address that clients connect to"
    )
    prepare.add_argument(
        "--link-port", type=int, help="the SuperLink's port on loopback (default: PORT + 1)"
    )
    serve.add_argument(
        "--listen", metavar="HOST:PORT", help="the address to bind (default: --address of prepare)"
    )
    revoke.add_argument("name", help="the client's name")
    join.add_argument("bundle", type=Path, help="the bundle's directory")
    join.add_argument("--data", type=Path, help="overrides data in node.toml")
    join.add_argument("--device", help="auto, cpu, cuda or cuda:N")
    return parser


def _run_local(arguments: argparse.Namespace) -> None:
    """Run a complete deployment on this machine, until Ctrl-C."""
    from fedunlearn.commands.cli.compose import compose_config
    from fedunlearn.core.config.stored_settings import resolve_paths

    config = resolve_paths(compose_config(arguments.overrides, "conf")[0])
    config.validate_consistency()
    from fedunlearn.runtime.deployment.local import run_local_deployment

    allowed_functions = [*arguments.allow, *filter(None, [config.model.get("_target_")])]
    run_local_deployment(Deployment(arguments.dir), config, allowed_functions, notify)


def _run_prepare(arguments: argparse.Namespace) -> None:
    """Create the certificates, and a key and a bundle per client. Run it again to add clients."""
    deployment, names = (
        Deployment(arguments.dir),
        [normalize("NFC", name) for name in arguments.names],
    )
    validate_client_names(names)
    if not deployment.exists:
        if not arguments.address:
            raise InputError(
                "A new deployment needs --address HOST:PORT, which clients connect to.",
                code="address-required",
            )
        port = split_address(arguments.address)[1]
        if arguments.link_port == port:
            raise InputError(
                f"--link-port {port} must differ from the port of --address.", code="port-conflict"
            )
        deployment.create_coordinator(arguments.address, arguments.link_port or port + 1)
    elif arguments.address not in (None, address := deployment.read_registry().address):
        raise InputError(
            f"The certificate in {deployment.path} is for {address}, not {arguments.address}.",
            code="certificate-host-mismatch",
        )
    deployment.add_clients({name: {"allow": arguments.allow} for name in names})
    _update_registered_keys(deployment)
    notify(
        f"Send each operator their bundle from {deployment.bundles_directory} over a secure"
        " channel, and then delete your copy, which contains their private key.\n"
        "Operators start a client with: ./start.sh --data FILE\n"
        "Start the coordinator with: fedunlearn deploy serve"
    )


def _run_serve(arguments: argparse.Namespace) -> None:
    """Run the coordinator's SuperLink behind nginx, until Ctrl-C."""
    from fedunlearn.runtime.deployment.coordinator import run_coordinator, watch_processes

    deployment = Deployment(arguments.dir)
    with run_coordinator(deployment, arguments.listen) as processes:
        notify(f"Ready for clients at {deployment.read_registry().address}.")
        watch_processes(processes)


def _run_revoke(arguments: argparse.Namespace) -> None:
    """Revoke a client's key. Its data stays in a model until `forget` removes it."""
    deployment = Deployment(arguments.dir)
    deployment.remove_client(arguments.name)
    _update_registered_keys(deployment)
    notify(f"The key of {arguments.name} is no longer accepted.")


def _run_join(arguments: argparse.Namespace) -> None:
    """Run a client from its bundle, until Ctrl-C."""
    from fedunlearn.runtime.deployment.node import join_deployment

    overrides = {
        "device": arguments.device,
        "data": arguments.data and str(arguments.data.absolute()),
    }
    overrides = {key: value for key, value in overrides.items() if value}
    join_deployment(arguments.bundle.expanduser().absolute(), overrides, notify)


def _update_registered_keys(deployment: Deployment) -> None:
    """Send the registry's keys to the SuperLink if it is running. It also reads them at startup."""
    with suppress(Timeout), FileLock(deployment.lock_path, blocking=False):
        return
    from fedunlearn.runtime.deployment.coordinator import create_control_client

    create_control_client(deployment).set_registered_keys(deployment.read_registry().clients)
