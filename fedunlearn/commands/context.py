"""Open a run for one command: lock its directory, resolve the config, and load its state.

Only the modules of `commands` use `Context`. They pass its members to the lower packages.
"""

import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any

from flwr.serverapp import Grid
from torch import nn

from fedunlearn.core.config.defaults import apply_task_defaults, resolve_auto_model
from fedunlearn.core.config.model_settings import NETWORK_MODEL
from fedunlearn.core.config.schema import Config
from fedunlearn.core.config.stored_settings import merge_stored_settings, resolve_paths
from fedunlearn.core.errors import InputError, format_list
from fedunlearn.core.names import normalize_unicode
from fedunlearn.core.notes import Notes
from fedunlearn.core.process_settings import redirect_logs
from fedunlearn.core.progress import Progress
from fedunlearn.federation.client.model_cache import ModelCache
from fedunlearn.federation.server.local_data import LocalData
from fedunlearn.federation.server.round_history import RoundHistory
from fedunlearn.numerics.models.weights import Weights
from fedunlearn.reporting.receipt_issuer import ReceiptIssuer
from fedunlearn.runtime.app.training import AppTraining
from fedunlearn.storage.receipt_backups import get_receipt_backup_directory
from fedunlearn.storage.run_directory import HISTORY, LOG, OWNED, RunDirectory
from fedunlearn.storage.run_state import RunState
from fedunlearn.unlearning.methods.interface import Method
from fedunlearn.unlearning.requests.inheritance import load_inheritance

DEFAULT_HISTORY_INTERVAL = 2  # rounds between stored updates, for a method that replays them


class RequiredClients(Enum):
    """How many of the expected clients must connect before a command starts."""

    ALL = auto()
    QUORUM = auto()  # the fraction `train.quorum`
    ANY = auto()  # the command itself handles the unavailable ones


@dataclass(frozen=True, kw_only=True)
class CommandOptions:
    """What a command declares about itself. Shared code reads this, and never the command name."""

    # The expected work in training rounds, by which `engine=auto` selects an engine.
    estimate_rounds: Callable[[Config, RunDirectory], float]
    required_clients: RequiredClients
    creates_run: bool = False  # the run directory need not exist
    trains_model: bool = False  # it runs the training rounds that the run lacks
    extends_training: bool = False  # it may raise an existing run's `train.rounds`
    imports_weights: bool = False  # the weights come from training outside this package
    changes_model: bool = True
    simulation_only: bool = False  # it computes on the clients' data in the server process
    reads_forgotten_clients: bool = False
    tolerates_deleted_data: bool = False  # a client in `request.clients` may have no readable data
    reports_integrity_errors: bool = False  # as a failed result, instead of raising them


@dataclass(frozen=True)
class Supplied:
    """Objects that a Python caller passes instead of the settings that would name them."""

    model: nn.Module | None = None
    clients: Mapping[Any, Any] | None = None
    test: Any = None
    weights: Weights | None = None
    initial: Weights | None = None
    grid: Grid | None = None  # of a ServerApp that Flower has started
    nodes: int | None = None  # the number of nodes to wait for on `grid`
    app: AppTraining | None = None  # that ServerApp's own strategy


@dataclass(frozen=True)
class Invocation:
    """A command's name and arguments. An existing run supplies the settings not in `given`."""

    command: str
    config: Config
    explicit_keys: frozenset[str] = frozenset()  # the dotted keys that the user set
    progress: Progress = field(default_factory=Progress)
    supplied: Supplied = field(default_factory=Supplied)


@dataclass(frozen=True, kw_only=True)
class Context(Invocation):
    """An invocation with its resolved config and its locked run."""

    options: CommandOptions
    run: RunState
    receipts: ReceiptIssuer  # commits a new model or ledger entries with their signed records
    cleanup: ExitStack  # closed when the command ends
    notes: Notes = field(default_factory=Notes)

    @cached_property
    def data(self) -> LocalData:
        """Return the data on this machine."""
        run = self.run
        optional_clients = {*run.pending.clients, *run.forgotten.clients}
        if self.options.tolerates_deleted_data:
            optional_clients |= run.requested_clients
        return LocalData(
            config=self.config,
            model_cache=ModelCache(self.supplied.model),
            client_sources=self.supplied.clients,
            test_source=self.supplied.test,
            skipped_clients=() if self.options.reads_forgotten_clients else run.forgotten.clients,
            optional_clients=optional_clients,
            progress=self.progress,
            notes=self.notes,
        )

    @property
    def history(self) -> RoundHistory:
        """Return the stored client updates of past rounds."""
        return RoundHistory(self.run.directory.derived / HISTORY, self.config.train)

    def replace_settings(self, section: str, **values: Any) -> Context:
        """Return a copy in which the config's `section` has `values`."""
        sections: Any = {section: replace(getattr(self.config, section), **values)}
        return replace(self, config=replace(self.config, **sections))

    def enable_history_for(self, methods: Sequence[Method]) -> Context:
        """Return a context in which a new run stores its rounds if a method replays them."""
        needs_history = any(method.needs_history for method in methods)
        if needs_history and not (self.config.train.history or self.run.directory.exists):
            return self.replace_settings("train", history=DEFAULT_HISTORY_INTERVAL)
        return self


@contextmanager
def open_context(invocation: Invocation, options: CommandOptions) -> Iterator[Context]:
    """Lock and verify the run, and resolve the config. An InputError leaves no new directory."""
    directory = RunDirectory.from_setting(invocation.config.dir, invocation.command)
    is_new_directory = not directory.path.exists()
    if not options.creates_run:
        directory.read_manifest()  # raises if there is no run
    conflicting_names = [name for name in OWNED if (directory.path / name).exists()]
    if conflicting_names and not directory.exists:
        raise InputError(
            f"{directory.path} is not a run, but holds {format_list(conflicting_names)}. Use"
            " another dir.",
            code="directory-not-empty",
        )
    try:
        with ExitStack() as cleanup:
            cleanup.enter_context(directory.acquire_lock())
            (directory.path / LOG).touch(0o600)  # a client's errors may name its samples
            # An app's strategy keeps logging its rounds to Flower's console.
            loggers = ("fedunlearn",) if invocation.supplied.app else ("fedunlearn", "flwr")
            cleanup.enter_context(redirect_logs(directory.path / LOG, loggers))
            config = _resolve_config(invocation, directory, options)
            notes = Notes()
            inheritance = load_inheritance(config, directory, notes)
            run = RunState(
                inheritance=inheritance,
                directory=directory,
                forgotten=directory.read_forgotten() if directory.exists else inheritance.request,
                key=directory.read_manifest().key if directory.exists else secrets.token_hex(16),
                requested_clients=frozenset(map(normalize_unicode, config.request.clients)),
            )
            receipts = ReceiptIssuer(directory, config.signing_key, config.engine)
            if directory.exists:
                directory.verify(get_receipt_backup_directory(config.engine, directory))
                receipts.sign_unsigned_records()
            arguments: Any = vars(invocation) | {"config": config}
            yield Context(
                **arguments,
                options=options,
                run=run,
                receipts=receipts,
                cleanup=cleanup,
                notes=notes,
            )
    except InputError:
        if is_new_directory and not directory.exists:
            shutil.rmtree(directory.path)
        raise


def _resolve_config(
    invocation: Invocation, directory: RunDirectory, options: CommandOptions
) -> Config:
    """Complete the given settings from the stored run, or from the defaults of a new one."""
    config, explicit_keys = resolve_paths(invocation.config), invocation.explicit_keys
    if directory.exists:
        manifest = directory.read_manifest()
        config = merge_stored_settings(
            manifest.config,
            config,
            explicit_keys,
            options.extends_training,
            manifest.external_round_count > 0,
        )
    else:
        config = apply_task_defaults(config, explicit_keys)
        if options.imports_weights:
            config = resolve_auto_model(config, explicit_keys, NETWORK_MODEL)
        if config.engine.name == "superlink" and "data.name" not in explicit_keys:
            config = replace(config, data=replace(config.data, name="files"))
    config.validate_consistency()
    return config
