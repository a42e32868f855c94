"""Connect to the clients through the configured engine, and identify each by its name."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from flwr.serverapp import Grid

from fedunlearn.commands.context import Context, RequiredClients
from fedunlearn.core.config.schema import Config, DataConfig, PrivacyConfig
from fedunlearn.core.config.task_settings import parse_task_spec
from fedunlearn.core.errors import FedUnlearnError, InputError, format_list
from fedunlearn.data import sources
from fedunlearn.data.client_dataset import ClientDataset
from fedunlearn.federation.server.exchange import wait_for_nodes
from fedunlearn.federation.server.federation import Federation, ServerOptions
from fedunlearn.federation.server.record_index import RecordIndex
from fedunlearn.federation.server.scope import RequestScope
from fedunlearn.federation.server.transport import ReplySpec, Transport
from fedunlearn.messages import NameQuery, NameReply, QueryContext
from fedunlearn.privacy.differential_privacy.validation import attach_privacy_budget
from fedunlearn.privacy.secure_aggregation.server import create_aggregation_privacy
from fedunlearn.runtime.engines.executor import SimulationExecutor
from fedunlearn.runtime.engines.simulation import Simulation, open_simulation
from fedunlearn.storage.run_directory import CLIENT_STATE, LOG
from fedunlearn.storage.run_state import RunState


def connect_clients(context: Context) -> Federation:
    """Return a federation of the connected clients, with its privacy mechanism but no metadata."""
    config, run, directory = context.config, context.run, context.run.directory
    spec = directory.read_manifest().model if directory.exists else None
    if spec and config.data.mask_255:
        spec = replace(spec, mask_255=config.data.mask_255)
    privacy = _keep_masking_for_subjects(config, run)
    query_context = QueryContext(
        seed=config.seed,
        model=spec,
        excluded_labels=[] if spec else run.inheritance.class_labels,
        data=config.data,
        partition=config.partition,
        privacy=privacy,
        task=parse_task_spec(config.task),
        device=config.engine.device,
        state_directory=str(directory.path.absolute() / CLIENT_STATE),
        app_config=context.supplied.app.get_train_config() if context.supplied.app else {},
    )
    if (grid := context.supplied.grid) is not None:
        transport = _connect_flower_grid(context, grid, query_context)
    elif config.engine.name == "superlink":
        transport = _connect_superlink(context)
        query_context = replace(  # deployed clients must not learn the server's paths
            query_context, data=DataConfig(holdout=config.data.holdout), state_directory=""
        )
    else:
        transport = connect_simulation(context, context.data.clients)
    federation = Federation(
        transport=transport,
        query_context=query_context,
        privacy=create_aggregation_privacy(privacy),
        options=ServerOptions(
            train=config.train,
            checks=config.checks,
            progress=context.progress,
            create_executor=SimulationExecutor,
            app=context.supplied.app,
        ),
        scope=RequestScope(
            forgotten=run.forgotten,
            pending=run.pending,
            inherited_run_keys=[inherited.key for inherited in run.inheritance.runs],
            records=RecordIndex.from_directory(directory),
        ),
    )
    return attach_privacy_budget(config, run.key, context.data, federation)


def _keep_masking_for_subjects(config: Config, run: RunState) -> PrivacyConfig:
    """Return `config.privacy`, with `secure` set if a masked run may have subject ids to hide.

    Otherwise clients that do not require masking would send exact counts before it is negotiated.
    """
    privacy, request = config.privacy, config.request
    if privacy.secure is not None or not run.directory.exists:
        return privacy
    has_subjects = run.forgotten.subject_ids or run.pending.subject_ids or request.subject_ids
    if not (has_subjects or isinstance(request.samples, str)):
        return privacy
    was_masked = any(record.masked for record in run.directory.read_manifest().rounds)
    return replace(privacy, secure=True) if was_masked else privacy


def connect_simulation(context: Context, clients: Mapping[str, ClientDataset]) -> Transport:
    """Return a transport to simulated clients with the datasets `clients`."""
    directory, options = context.run.directory, context.options
    grid = Simulation(
        clients,
        context.config.engine,
        context.supplied.model,
        log_file=directory.path.absolute() / LOG,
        expected_rounds=options.estimate_rounds(context.config, directory),
        computes_on_server=options.simulation_only,
    )
    return open_simulation(grid, context.cleanup)


def _connect_flower_grid(context: Context, grid: Grid, query_context: QueryContext) -> Transport:
    """Wait for the nodes of a ServerApp's `grid`, and query their names."""
    config, run, node_count = context.config, context.run, context.supplied.nodes
    if node_count is None:
        has_sources = config.data.path or config.data.function
        node_count = (
            len(sources.get_client_sources(config.data))
            if has_sources
            else config.partition.clients
        )
    retained_count = max(1, node_count - len({*run.forgotten.clients, *run.withdrawing_clients}))
    node_ids = wait_for_nodes(
        lambda: list(grid.get_node_ids()),
        lambda nodes: len(nodes) >= retained_count,
        lambda nodes: len(nodes) >= node_count,
        config.engine.wait,
    )
    min_count = 1 if context.options.required_clients is RequiredClients.ANY else retained_count
    if len(node_ids) < min_count:
        raise FedUnlearnError(
            f"Only {len(node_ids)} of {node_count} clients connected within"
            f" engine.wait={config.engine.wait:g} s.",
            code="connection-timeout",
        )
    nodes = {f"at node {node_id}": node_id for node_id in node_ids}
    transport = Transport(grid, nodes, config.engine.timeout)
    # A run of release 0.2.0 may know a node as `at node N`, which then stays its name.
    unnamed = sorted(nodes.keys() - set(run.contributors))
    messages = transport.build_messages(
        NameQuery(), dict.fromkeys(unnamed, replace(query_context, model=None))
    )
    replies = transport.read_replies(
        transport.send_messages(messages), unnamed, ReplySpec(NameReply)
    )
    names = {placeholder: reply.name for placeholder, reply in replies}
    nodes = {names.get(placeholder, placeholder): node_id for placeholder, node_id in nodes.items()}
    if len(nodes) < len(node_ids):
        raise InputError(
            "Two clients have the same name. Set name in each node's config.",
            code="duplicate-client-name",
        )
    return replace(transport, nodes=nodes)


def _connect_superlink(context: Context) -> Transport:
    """Wait for the registered clients of a deployment. A forgotten client is never addressed."""
    from fedunlearn.runtime.engines.superlink import open_superlink_grid

    engine, run, required = context.config.engine, context.run, context.options.required_clients
    if context.options.simulation_only:
        raise InputError(
            f"{context.command} compares with every client's rows, so it is for simulations."
            " With engine=superlink, use train, forget and audit.",
            code="simulation-only",
        )
    if {"data.path", "data.function"} & context.explicit_keys:
        context.notes.add("Each client reads the data in its own config, so data.path is not used.")
    grid = context.cleanup.enter_context(
        open_superlink_grid(Path(engine.deployment), engine.timeout)
    )
    registered = set(grid.registered_keys) - set(run.forgotten.clients)
    expected = registered - run.withdrawing_clients
    if required is RequiredClients.ANY:
        expected &= set(run.contributors)
    with context.progress.stage("Waiting for clients"):
        online = wait_for_nodes(
            grid.get_online_nodes, expected.issubset, registered.issubset, engine.wait
        )
    nodes = {name: node_id for name, node_id in online.items() if name in registered}
    missing = sorted(expected - nodes.keys())
    if missing and not (nodes and required is RequiredClients.ANY):
        cause = f"These clients did not connect within engine.wait={engine.wait:g} s"
        has_quorum = 1 - len(missing) / len(expected) >= context.config.train.quorum
        if required is RequiredClients.ALL or not has_quorum:
            raise FedUnlearnError(
                f"{cause}: {format_list(missing)}. Nothing was changed.", code="connection-timeout"
            )
        context.notes.add(f"{cause}, and were left out: {format_list(missing)}.")
    if not nodes:
        raise FedUnlearnError(
            "No client is connected. Nothing was changed.", code="no-client-connected"
        )
    return Transport(grid, nodes, engine.timeout, len(nodes))
