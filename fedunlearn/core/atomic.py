"""Atomic writes, of one file or of several together."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

STAGED, DECIDED, REMOVALS = ".staged", ".decided", ".removals.json"


@contextmanager
def open_atomically(path: Path, private: bool = False) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` once it is complete and synced to disk.

    A `private` file is readable by its owner only.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.touch(0o600 if private else 0o666)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_file(path: Path, content: bytes, private: bool = False) -> None:
    """Write `content` to `path` atomically."""
    with open_atomically(path, private) as file:
        file.write(content)


def commit_files(
    directory: Path, files: Mapping[str, bytes], remove: Sequence[str], private: Sequence[str]
) -> None:
    """Write `files` and delete `remove` in one atomic step.

    The commit point is one rename. Before it nothing has changed; after it, `recover_commit`
    completes the commit. The files named in `private` are readable by their owner only.
    """
    try:
        for name, content in {**files, REMOVALS: json.dumps(list(remove)).encode()}.items():
            write_file(directory / STAGED / name, content, name in private)
        _sync_directory(directory / STAGED)
        (directory / STAGED).replace(directory / DECIDED)
        _sync_directory(directory)
    finally:
        recover_commit(directory)


def recover_commit(directory: Path) -> None:
    """Discard a staged commit, and complete a decided one. The caller must hold the lock."""
    _delete(directory / STAGED)
    decided = directory / DECIDED
    if (decided / REMOVALS).exists():
        for path in sorted(decided.iterdir()):
            if path.name != REMOVALS:
                path.replace(directory / path.name)
        removals = set(json.loads((decided / REMOVALS).read_text()))
        for path in [*directory.glob("*/*"), *directory.iterdir()] if removals else ():
            if path.relative_to(directory).as_posix() in removals:
                _delete(path)
        _sync_directory(directory)
    _delete(decided)


def delete_partial_files(directory: Path) -> None:
    """Delete the temporary files that interrupted writes left in `directory`. Needs its lock."""
    for path in directory.glob(".*.partial"):
        _delete(path)


def read_committed_file(directory: Path, name: str) -> bytes:
    """Read the file `name` as of the last decided commit, without a lock."""
    try:
        return (directory / DECIDED / name).read_bytes()
    except FileNotFoundError:
        return (directory / name).read_bytes()


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _sync_directory(directory: Path) -> None:
    if os.name == "posix":  # elsewhere a directory cannot be opened
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
