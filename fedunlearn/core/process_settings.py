"""Process-wide settings, each changed within a context and then restored."""

import ctypes
import gc
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

LOOPBACK = "127.0.0.1,localhost"
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h


@contextmanager
def override_environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set the environment variables `values` within the context."""
    previous = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(previous)


@contextmanager
def freeze_imported_objects() -> Iterator[None]:
    """Collect no garbage during the block's imports, and exempt their objects from collection.

    PyTorch's import creates objects that live as long as the process. Use it only
    in a process of ours, because all other existing objects are exempted too.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def release_memory() -> None:
    """Return freed memory to the system, which glibc does only for the top of its heap."""
    gc.collect()
    _call_glibc("malloc_trim", 0)


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Stop glibc from returning each batch's memory, only to page it in for the next batch."""

    def set_thresholds(block_bytes: int) -> None:
        _call_glibc("mallopt", M_MMAP_THRESHOLD, block_bytes)
        _call_glibc("mallopt", M_TRIM_THRESHOLD, 2 * block_bytes)

    set_thresholds(2**28)
    try:
        yield
    finally:
        set_thresholds(2**25)  # the old values cannot be read; this is glibc's dynamic maximum
        _call_glibc("malloc_trim", 0)


def _call_glibc(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)


def get_no_proxy_environment() -> dict[str, str]:
    """Return the variables that make httpx and gRPC bypass `HTTP_PROXY` for loopback hosts."""
    hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    hosts = hosts if hosts == "*" else ",".join(filter(None, [hosts, LOOPBACK]))
    return {"no_proxy": hosts, "NO_PROXY": hosts}


@contextmanager
def set_torch_threads(count: int) -> Iterator[None]:
    """Set PyTorch's number of threads to `count` within the context."""
    import torch  # a deployment's supervising processes use this module, and stay small

    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


@contextmanager
def redirect_logs(
    path: Path, names: tuple[str, ...] = ("fedunlearn", "flwr", "ray")
) -> Iterator[None]:
    """Send the loggers `names` to the file `path` only, within the context."""
    handler = logging.FileHandler(path, encoding="utf-8", delay=True)
    handler.setFormatter(logging.Formatter("%(asctime)s %(name)s %(levelname)s %(message)s"))
    loggers = [logging.getLogger(name) for name in names]
    previous = [(logger.handlers, logger.propagate, logger.level) for logger in loggers]
    for logger in loggers:
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        for logger, (handlers, propagate, level) in zip(loggers, previous, strict=True):
            logger.handlers, logger.propagate = handlers, propagate
            logger.setLevel(level)
        handler.close()
