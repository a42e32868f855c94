"""The run directory: its file names, its manifest, and the atomic commit that changes it."""

import json
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import field, replace
from fnmatch import fnmatch
from hashlib import sha256
from os import PathLike
from pathlib import Path
from typing import Annotated, Any

from filelock import FileLock, Timeout

from fedunlearn.core import atomic
from fedunlearn.core.config.fields import define_record, dump_record, get_type_adapter, store_as
from fedunlearn.core.config.schema import ModelSpec
from fedunlearn.core.config.stored_settings import flatten_settings, get_immutable_settings
from fedunlearn.core.errors import FedUnlearnError, InputError, format_list
from fedunlearn.core.receipt_names import PUBLIC_KEY, RECEIPT_PATTERN, TRAINING_RECORD_PATTERN
from fedunlearn.core.requests import Request
from fedunlearn.core.results import Cost, RoundRecord
from fedunlearn.core.seeds import derive_seed
from fedunlearn.storage import ledger, migrations
from fedunlearn.storage.app_record import AppRecord
from fedunlearn.storage.inheritance import Inheritance

FORMAT = 5  # `migrations` converts the earlier ones
CHECKSUM_KEY = "seal"
MANIFEST, LEDGER, LOG, LOCK = "run.json", "ledger.jsonl", "run.log", ".lock"
MODEL, INITIAL = "model.safetensors", "initial.safetensors"
CHECKPOINT, CANDIDATE = "checkpoint.safetensors", "candidate.safetensors"
INHERITANCE = "inherited-requests.json"
CLIENT_STATE, QUEUE = "client-state", "waiting-requests"
# Every other file derived from clients' data goes into this directory, which each request empties.
DERIVED = "derived"
HISTORY, MODELS, SNAPSHOT = "round-history", "experiment-models", "curvature-"
METRICS_JSON, METRICS_CSV, REPORT = "metrics.json", "metrics.csv", "report.html"
METRICS_MARKDOWN, METRICS_LATEX = "metrics.md", "metrics.tex"
RESULT_FILES = (METRICS_JSON, METRICS_CSV, METRICS_MARKDOWN, METRICS_LATEX, REPORT)
OWNED = (DERIVED, QUEUE, CHECKPOINT, CANDIDATE, LEDGER, MODEL, INITIAL, *RESULT_FILES)
# The files whose hashes the manifest records.
HASHED_PATTERNS = (
    INITIAL,
    CHECKPOINT,
    MODEL,
    INHERITANCE,
    PUBLIC_KEY,
    RECEIPT_PATTERN,
    TRAINING_RECORD_PATTERN,
)


class IntegrityError(InputError):
    """A file does not match the hash or checksum that the run recorded."""


class RunLockedError(FedUnlearnError):
    """Another command holds the run directory's lock."""


@define_record
class Manifest:
    """The content of `run.json`."""

    format: int = FORMAT
    config: dict[str, Any]
    model: ModelSpec
    has_ids: Annotated[dict[str, bool], store_as("own_ids")]  # by client
    contributors: list[str] = field(default_factory=list)
    rounds: list[RoundRecord] = field(default_factory=list)
    cost: Cost = field(default_factory=Cost)
    hashes: dict[str, str] = field(default_factory=dict)
    ledger_head: str = ledger.GENESIS
    # Of an adopted model: its rounds of training, and whether it came without initial weights.
    external_round_count: Annotated[int, store_as("rounds_elsewhere")] = 0
    has_generated_initial: Annotated[bool, store_as("fresh_initial")] = False
    key: str = field(default_factory=lambda: secrets.token_hex(16))  # names the clients' records
    epsilon: dict[str, float] = field(default_factory=dict)  # spent, as each client last reported
    app: AppRecord | None = None  # if a Flower app's own strategy trains the run
    # Of a linear model's categories, by column and then by code.
    category_names: dict[str, dict[int, str]] = field(default_factory=dict)
    public_keys: list[str] = field(default_factory=list)  # that have signed, as PEM, latest first
    signing_key_path: str | None = None  # from the setting `signing_key`
    signed_model: str | None = None  # the hash of the latest model that a signed record describes

    @property
    def study_id(self) -> str:
        """The public identifier of the run, from which `key` cannot be computed."""
        return sha256(f"study {self.key}".encode()).hexdigest()[:32]

    @property
    def current_weights_file(self) -> str:
        """The name of the file with the latest weights."""
        return next(name for name in (CHECKPOINT, MODEL, INITIAL) if name in self.hashes)

    @property
    def clients(self) -> set[str]:
        """The names of all clients that the run has seen."""
        return {*self.has_ids, *self.contributors}

    @property
    def total_round_count(self) -> int:
        """The number of training rounds, including those before an adoption."""
        return self.external_round_count + len(self.rounds)


class RunDirectory:
    """Verified reads and atomic writes of one run's files."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path, self.derived = Path(path), Path(path, DERIVED)

    @classmethod
    def from_setting(cls, setting: str | None, command: str) -> RunDirectory:
        """Return the run directory named by the setting `dir` of `command`."""
        if not setting:
            raise InputError(
                f"The setting dir is required: fedunlearn {command} dir=RUN",
                code="directory-required",
            )
        path = Path(setting).expanduser()
        if path.exists() and not path.is_dir():
            raise InputError(f"dir={path} is a file, not a directory.", code="not-a-directory")
        return cls(path)

    @property
    def exists(self) -> bool:
        """Whether the directory has a committed manifest."""
        return (self.path / MANIFEST).exists() or (self.path / atomic.DECIDED / MANIFEST).exists()

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock out other commands, finish an interrupted commit, and upgrade an older format."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / LOCK, blocking=False)
        try:
            lock.acquire()
        except Timeout:
            raise RunLockedError(
                f"Another command holds the lock of {self.path}.", code="run-locked"
            ) from None
        try:
            for directory in (self.path, self.path / CLIENT_STATE):
                atomic.delete_partial_files(directory)
            atomic.recover_commit(self.path)
            self._upgrade_format()
            yield
        finally:
            lock.release()

    def _upgrade_format(self) -> None:
        """Store the run in the current format, so that earlier releases refuse to open it."""
        if self.exists and (manifest := self.read_manifest()).format < FORMAT:
            self.verify()  # before the commit renews the checksum
            migrations.move_derived_files(self.path, manifest.format)
            self.commit(manifest, {})

    def delete_untrained_run(self) -> None:
        """Delete a run that has no round and no request, so that its settings bind no retry."""
        if not self.exists or self.read_manifest().total_round_count:
            return
        with self.acquire_lock():
            manifest = self.read_manifest()
            if not (
                manifest.total_round_count or self.read_ledger() or (self.path / QUEUE).exists()
            ):
                for name in (INITIAL, LEDGER, MANIFEST):
                    (self.path / name).unlink(missing_ok=True)

    def list_superseded_files(self, excluded_name: str) -> list[str]:
        """Return the relative paths that committing a request must remove.

        They may derive from the request's data. The derived file `excluded_name` is left out.
        """
        derived = [path.name for path in self.derived.glob("*") if path.name != excluded_name]
        return [CHECKPOINT, CANDIDATE, *(f"{DERIVED}/{name}" for name in derived)]

    def read_manifest(self) -> Manifest:
        """Read `run.json`, verify its checksum, and convert it to the current format."""
        if not self.exists:
            raise InputError(
                f"{self.path} contains no run. Create one with: fedunlearn train dir=...",
                code="run-not-found",
            )
        try:
            content = json.loads(atomic.read_committed_file(self.path, MANIFEST))
            if (version := content["format"]) in range(1, FORMAT + 1):
                checksum = _compute_checksum(content)
                if migrations.has_checksum(version) and content.pop(CHECKSUM_KEY) != checksum:
                    raise IntegrityError(
                        f"{self.path / MANIFEST} was edited. Restore it.", code="manifest-edited"
                    )
                migrations.upgrade_manifest(content, checksum)
                return Manifest(**content)
        except IntegrityError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise IntegrityError(
                f"{self.path / MANIFEST} is damaged.", code="manifest-damaged"
            ) from error
        raise InputError(
            f"{self.path} has format {version}, which is later than {FORMAT}. Upgrade fedunlearn.",
            code="format-too-new",
        )

    def read_verified_file(self, name: str) -> bytes:
        """Read the file `name`, and verify it against its hash in the manifest."""
        content = self._read_file(name)
        if sha256(content).hexdigest() != self.read_manifest().hashes.get(name):
            raise IntegrityError(
                f"{self.path / name} is missing, or does not match its hash in {MANIFEST}.",
                code="weights-file-changed",
            )
        return content

    def read_ledger(self) -> list[ledger.LedgerEntry]:
        """Read and verify the ledger, without a lock: a concurrent commit causes a retry."""
        head = self.read_manifest().ledger_head
        try:
            return list(ledger.parse_ledger(self._read_file(LEDGER), head))
        except ledger.BrokenLedgerError as error:
            if self.read_manifest().ledger_head != head:
                return self.read_ledger()
            raise IntegrityError(f"In {self.path}, {error}.", code="ledger-broken") from error

    def read_ledger_lines(self) -> list[ledger.LedgerLine]:
        """Return each verified entry with its bytes and hash. A concurrent commit only appends."""
        lines = zip(self.read_ledger(), self._read_file(LEDGER).splitlines(True), strict=False)
        return [ledger.LedgerLine(entry, line, json.loads(line)["hash"]) for entry, line in lines]

    def read_ledger_hashes(self) -> list[str]:
        """Return the hash of each ledger line."""
        return [line.hash for line in self.read_ledger_lines()]

    def verify(self, receipt_copies: Path | None = None) -> None:
        """Raise IntegrityError unless the manifest, the ledger and the receipts are consistent.

        Whoever edits `run.json` can recompute its checksum, so that alone is not enough.
        `receipt_copies` is another directory with copies of the receipts.
        """
        manifest, entries = self.read_manifest(), self.read_ledger()
        settings = flatten_settings(manifest.config)
        if manifest.model.seed != derive_seed(settings["seed"], "initial weights"):
            raise IntegrityError(
                f"The seed in {self.path / MANIFEST} was edited. Restore it.",
                code="manifest-edited",
            )
        if entries:
            last = entries[-1]
            model_hash = manifest.hashes[manifest.current_weights_file if last.admitted else MODEL]
            if last.rounds == manifest.total_round_count and last.model_after != model_hash:
                raise IntegrityError(
                    f"{self.path / MODEL} does not match model_after in the last ledger line.",
                    code="model-ledger-mismatch",
                )
            if edited := [key for key, value in last.split.items() if settings.get(key) != value]:
                raise IntegrityError(
                    f"{format_list(edited)} in {self.path / MANIFEST} was edited.",
                    code="manifest-edited",
                )
        unrecorded_receipts = [
            path
            for directory in filter(None, (self.path, receipt_copies))
            for path in directory.glob(RECEIPT_PATTERN)
            if (number := path.stem.removeprefix("receipt-")).isdecimal()
            and int(number) > len(entries)
        ]
        if unrecorded_receipts:
            raise IntegrityError(
                f"The ledger lacks the requests of {format_list(sorted(unrecorded_receipts))}: a"
                " backup was copied over the run, and the model contains their data again. Restore"
                " the latest backup, or move these receipts elsewhere and repeat their requests.",
                code="backup-restored",
            )

    def read_forgotten(self) -> Request:
        """Return everything that the ledger records as forgotten, or that the run has inherited."""
        return ledger.collect_forgotten(self.read_ledger(), self.read_inheritance().request)

    def read_inheritance(self) -> Inheritance:
        """Read and verify the requests that the run took over from earlier runs."""
        if INHERITANCE not in self.read_manifest().hashes:
            return Inheritance()
        return get_type_adapter(Inheritance).validate_json(self.read_verified_file(INHERITANCE))

    def commit(
        self,
        manifest: Manifest,
        files: Mapping[str, bytes],
        entries: Sequence[ledger.LedgerEntry] = (),
        remove: Sequence[str] = (),
    ) -> None:
        """Write `files`, `manifest` and `entries`, and delete `remove`, in one atomic step."""
        hashes = {name: digest for name, digest in manifest.hashes.items() if name not in remove}
        for name, file_content in files.items():
            if any(fnmatch(name, pattern) for pattern in HASHED_PATTERNS):
                hashes[name] = sha256(file_content).hexdigest()
        lines = ledger.chain_entries(entries, manifest.ledger_head)
        head = lines[-1].hash if lines else manifest.ledger_head
        new_content = b"".join(line.content for line in lines)
        files = {**files, LEDGER: self._read_file(LEDGER) + new_content}
        manifest = replace(
            manifest, format=FORMAT, hashes=dict(sorted(hashes.items())), ledger_head=head
        )
        content = dump_record(manifest, mode="json")
        content[CHECKSUM_KEY] = _compute_checksum(content)
        files[MANIFEST] = json.dumps(content, indent=1).encode()
        atomic.commit_files(
            self.path, files, remove, private=[INHERITANCE, LEDGER]
        )  # it contains ids

    def _read_file(self, name: str) -> bytes:
        try:
            return atomic.read_committed_file(self.path, name)
        except FileNotFoundError:
            return b""


def _compute_checksum(manifest: Mapping[str, Any]) -> str:
    """Return the hash of a manifest's content, without the paths and other mutable settings."""
    content = {key: value for key, value in manifest.items() if key != CHECKSUM_KEY}
    content |= {
        "config": get_immutable_settings(content["config"]),
        "model": content["model"] | {"search_path": None},
    }
    return sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
