"""The subprocess that runs a client's ClientApp. A crash or a hang becomes an error reply.

Only the subprocess imports PyTorch, so the imports that need it are inside functions.
"""

import logging
import os
import signal
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from functools import cache
from multiprocessing import active_children, get_context
from pathlib import Path
from typing import Any, Self

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from fedunlearn.core.errors import FAILED, InputError
from fedunlearn.core.process_settings import freeze_imported_objects, redirect_logs, release_memory
from fedunlearn.runtime.deployment.bundle import NodeSettings
from fedunlearn.runtime.deployment.processes import exit_with_parent

POLL_INTERVAL_SECONDS = 5.0
_LOG_REDIRECTION = ExitStack()  # stays open for the lifetime of the worker process


class Worker:
    """The parent's handle to the subprocess, which it restarts after a crash or a timeout."""

    def __init__(self, settings: NodeSettings, log_path: Path) -> None:
        self.settings, self.log_path = settings, log_path

    def __enter__(self) -> Self:
        try:
            self._start_process().result()
            self.pool.submit(_validate_settings, self.settings, self.log_path).result()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: Any) -> None:
        for process in active_children():
            if process.pid == self.pid:
                process.kill()
        self.pool.shutdown(cancel_futures=True)

    def handle_message(self, message: Message, is_pending: Callable[[], bool]) -> Message:
        """Return the reply or an error reply. Abort if `is_pending` becomes false."""
        metadata, deadline = message.metadata, time.monotonic() + message.metadata.ttl
        config = _build_node_config(self.settings, self.log_path)
        context = Context(metadata.run_id, metadata.dst_node_id, config, RecordDict(), {})
        try:
            future = self._submit_call(_run_client_app, message, context)
            while not wait([future], min(POLL_INTERVAL_SECONDS, metadata.ttl)).done:
                if time.monotonic() > deadline or not is_pending():
                    raise TimeoutError
            return future.result()
        except Exception as error:
            self._restart_process()
            reason = "timed out" if isinstance(error, TimeoutError) else "crashed"
            return Message(Error(FAILED, reason), reply_to=message)

    def release_memory(self) -> None:
        """Release the memory that the subprocess allocated for the last command."""
        self._submit_call(_release_process_memory)

    def _submit_call(self, *call: Any) -> Future[Any]:
        try:
            return self.pool.submit(*call)
        except BrokenProcessPool:  # the process was killed while idle
            self._restart_process()
            return self.pool.submit(*call)

    def _restart_process(self) -> None:
        self.__exit__()
        self._start_process()

    def _start_process(self) -> Future[None]:
        self.pid = 0
        self.pool = ProcessPoolExecutor(1, get_context("spawn"), exit_with_parent, (os.getpid(),))
        self.pid = self.pool.submit(os.getpid).result()
        return self.pool.submit(_initialize_process, self.settings, self.log_path)


def _build_node_config(settings: NodeSettings, log_path: Path) -> dict[str, Any]:
    return settings.to_node_config() | {"state": str(log_path.with_name("state"))}


def _initialize_process(settings: NodeSettings, log_path: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with freeze_imported_objects():
        import torch

        _get_client_app()
    _LOG_REDIRECTION.enter_context(redirect_logs(log_path))
    if settings.threads:
        torch.set_num_threads(settings.threads)


def _validate_settings(settings: NodeSettings, log_path: Path) -> None:
    """Check the device and load the data, so that the operator sees errors at startup."""
    import torch

    from fedunlearn.federation.client.policy import ClientPolicy
    from fedunlearn.numerics.models.batching import count_gpus
    from fedunlearn.runtime.node_data import load_node_data
    from fedunlearn.storage.client_journal import load_private_key

    device = torch.device("cpu" if settings.device == "auto" else settings.device)
    if device.type == "cuda" and (device.index or 0) >= count_gpus():
        raise InputError(
            f"device is {device}, but PyTorch finds {count_gpus()} GPUs.", code="no-gpu"
        )
    load_node_data(0, tuple(settings.to_node_config().items()))
    if settings.secure:  # so that operators can exchange public keys before the first command
        load_private_key(
            ClientPolicy.from_node_config(_build_node_config(settings, log_path)).get_journal_path(
                ""
            )
        )


@cache
def _get_client_app() -> ClientApp:
    from fedunlearn.runtime.client_app import client_app
    from fedunlearn.runtime.node_data import node_rows

    return client_app(node_rows)


def _run_client_app(message: Message, context: Context) -> Message:
    try:
        return _get_client_app()(message, context)
    except Exception:  # the app itself reports every error except a decoding error
        logging.getLogger("fedunlearn").exception("A message could not be read.")
        reason = "could not read the message; it may have another release of fedunlearn"
        return Message(Error(FAILED, reason), reply_to=message)


def _release_process_memory() -> None:
    import torch

    release_memory()
    torch.cuda.empty_cache()
