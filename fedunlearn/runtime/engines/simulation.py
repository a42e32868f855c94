"""Start and stop the engine of a simulation."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from flwr.app import Message
from torch import nn

from fedunlearn.core.config.schema import EngineConfig
from fedunlearn.core.errors import FedUnlearnError
from fedunlearn.core.process_settings import retain_freed_memory, set_torch_threads
from fedunlearn.core.progress import log
from fedunlearn.data.client_dataset import ClientDataset
from fedunlearn.federation.server.federation import Federation
from fedunlearn.federation.server.transport import Transport
from fedunlearn.messages import QueryContext
from fedunlearn.numerics.models.batching import choose_device, compute_outputs, move_model_to_device
from fedunlearn.numerics.models.building import build_model
from fedunlearn.numerics.models.validation import make_example_batch
from fedunlearn.privacy.differential_privacy import accounting
from fedunlearn.runtime.engines import resources
from fedunlearn.runtime.engines.inline import InlineGrid
from fedunlearn.runtime.engines.selection import is_ray_faster, requires_ray
from fedunlearn.runtime.engines.workload import Workload

if TYPE_CHECKING:
    from fedunlearn.runtime.engines.ray_pool import RayPool


class Simulation(InlineGrid):
    """A grid whose clients run inline until `start`, so bad input fails before Ray starts."""

    def __init__(
        self,
        clients: Mapping[str, ClientDataset],
        config: EngineConfig,
        model: nn.Module | None,
        *,
        log_file: Path,
        expected_rounds: float,
        computes_on_server: bool,
    ) -> None:
        """Set up the grid. With `computes_on_server`, this process is warmed up under Ray too."""
        super().__init__(clients, config.timeout, model)
        self.config, self.needs_ray, self.log_file = config, requires_ray(config), log_file
        self.expected_rounds, self.computes_on_server = expected_rounds, computes_on_server
        self.resources = resources.get_local_resources(config, len(clients))
        self.pool: RayPool | None = None
        self.workload: Workload | None = None  # set by `start`
        self.is_started, self.cleanup = False, ExitStack()

    @property
    def workers(self) -> int:
        """The number of clients that run concurrently."""
        return self.pool.resources.workers if self.pool else 1

    def start(self, federation: Federation) -> None:
        """Select the engine and start it, unless it is already running."""
        if self.is_started:
            return
        self.workload = Workload(federation, self.config.streams)
        if self.config.threads is None and self.resources.threads > 1:
            thread_count = self.workload.limit_thread_count(self.resources.threads)
            self.resources = replace(self.resources, threads=thread_count)
        self.cleanup.enter_context(set_torch_threads(self.resources.threads))
        # An experiment compares the times of methods, of which some use Adam.
        uses_adam = self.computes_on_server or federation.train.optimizer in ("adam", "adamw")
        warm_up = partial(warm_up_process, federation.query_context, uses_adam)
        if self.needs_ray or is_ray_faster(
            self.config, self.expected_rounds, self.workload, self.resources
        ):
            self._start_ray(warm_up)
        if self.pool is None or self.computes_on_server:
            self.cleanup.enter_context(retain_freed_memory())
            warm_up(self.model)
        log.info("Clients run %s.", f"on {self.workers} Ray workers" if self.pool else "inline")
        self.is_started = True

    def close(self) -> None:
        """Stop the engine. Clients then run inline until the next `start`."""
        self.pool, self.is_started = None, False
        self.simulated_clients.clear_members()
        self.cleanup.close()

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Queue `messages`, and return their ids."""
        message_ids = super().push_messages(messages)
        if self.pool and message_ids:
            self.pool.prepare_for_message(self.queue[message_ids[0]])
        return message_ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:  # type: ignore[override]
        """Return at least one reply to `message_ids`."""
        if self.pool is None:
            return super().pull_messages(message_ids)
        return self.pool.wait_for_replies(list(message_ids))

    def _start_ray(self, warm_up: Callable[[nn.Module | None], None]) -> None:
        from fedunlearn.runtime.engines.ray_runtime import start_ray_pool  # a slow import

        pool = start_ray_pool(self, self.config, self.resources, warm_up, self.log_file)
        try:
            self.pool = self.cleanup.enter_context(pool)
        except FedUnlearnError as error:  # for example, the data cannot be serialized
            if self.needs_ray:
                raise
            log.info("Ray is not used. %s", error)


def warm_up_process(
    query_context: QueryContext, uses_adam: bool, model_object: nn.Module | None
) -> None:
    """Run a step on synthetic data, so that lazy imports and device startup are not timed."""
    weight = torch.zeros(1, requires_grad=True)
    weight.sum().backward()
    if uses_adam or query_context.budget:  # `torch.optim` and `torch.func` import the compiler
        torch.optim.Adam([weight]).step()
    if query_context.budget:
        accounting.compute_epsilon([], query_context.budget.delta)
    if query_context.model is not None:
        model = build_model(query_context.model, model_object)
        example = make_example_batch(query_context.model).x
        transform = move_model_to_device(model, example, choose_device(query_context.device))
        compute_outputs(model, transform, example)


def open_simulation(grid: Simulation, cleanup: ExitStack) -> Transport:
    """Return a transport on `grid`. Its thread count and its engine last until `cleanup` closes."""
    cleanup.enter_context(set_torch_threads(grid.resources.threads))
    cleanup.callback(grid.close)
    return Transport(grid, grid.nodes, grid.timeout)


def start_engine(federation: Federation) -> None:
    """Start a simulation's engine. Call it after validating the input and before any timing."""
    if isinstance(grid := federation.transport.grid, Simulation):
        with federation.progress.stage("Starting the engine"):
            grid.start(federation)


def stop_engine(federation: Federation) -> None:
    """Stop a simulation's engine, which can be restarted. Only one may run at a time."""
    if isinstance(grid := federation.transport.grid, Simulation):
        grid.close()
