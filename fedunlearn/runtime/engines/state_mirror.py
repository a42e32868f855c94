"""Replication of client state on a cluster, whose nodes may fail or lack the run directory.

Each worker has a replica, whose changes are committed only when they arrive with a reply. Lost work
can therefore be repeated without reusing a mask or spending a privacy budget twice.
"""

import os
from pathlib import Path

from fedunlearn.core import atomic

FileChanges = dict[str, bytes | None]  # contents by file name; None for a deleted file


class PrimaryState:
    """The state directory on this machine, and the file versions that each worker has."""

    def __init__(self) -> None:
        self.directory = Path()
        self.versions: dict[str, tuple[int, ...]] = {}
        self.worker_versions: dict[object, dict[str, tuple[int, ...]]] = {}

    def scan_directory(self, directory: Path) -> None:
        """Read the current version of each file in `directory`."""
        self.directory = directory
        self.versions = {path.name: _get_file_version(path) for path in _list_files(directory)}

    def collect_changes(self, worker: object) -> FileChanges:
        """Return the changes that `worker` lacks, and record them as sent."""
        old_versions = self.worker_versions.get(worker, {})
        self.worker_versions[worker] = dict(self.versions)
        changes: FileChanges = dict.fromkeys(old_versions.keys() - self.versions.keys())
        stale_names = [
            name for name, version in self.versions.items() if old_versions.get(name) != version
        ]
        return changes | {name: (self.directory / name).read_bytes() for name in stale_names}

    def apply_changes(self, worker: object, changes: FileChanges) -> None:
        """Write the changes that `worker` has returned."""
        for name, content in changes.items():
            if content is None:
                (self.directory / name).unlink(missing_ok=True)
                self.versions.pop(name, None)
            else:
                atomic.write_file(self.directory / name, content, private=True)
                self.worker_versions[worker][name] = self.versions[name] = _get_file_version(
                    self.directory / name
                )


class StateReplica:
    """A worker's replica. A synchronized file has mtime 0, so any other mtime marks a change."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.synchronized_names = directory, set[str]()
        directory.mkdir()

    def apply_changes(self, changes: FileChanges) -> None:
        """Write the changes that the primary has sent."""
        for name, content in changes.items():
            if content is None:
                (self.directory / name).unlink(missing_ok=True)
                self.synchronized_names.discard(name)
            else:
                (self.directory / name).write_bytes(content)
                self._mark_synchronized(self.directory / name)

    def collect_changes(self) -> FileChanges:
        """Return the changes since the last synchronization."""
        paths = _list_files(self.directory)
        changes: FileChanges = dict.fromkeys(
            self.synchronized_names - {path.name for path in paths}
        )
        self.synchronized_names -= changes.keys()
        for path in paths:
            if path.stat().st_mtime_ns:
                changes[path.name] = path.read_bytes()
                self._mark_synchronized(path)
        return changes

    def _mark_synchronized(self, path: Path) -> None:
        os.utime(path, ns=(0, 0))
        self.synchronized_names.add(path.name)


def _list_files(directory: Path) -> list[Path]:
    return list(directory.glob("[!.]*"))


def _get_file_version(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_mtime_ns, status.st_size
