"""Synthetic client files, and helpers that run the command line on them in this process."""

import contextlib
import io
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedunlearn.commands.cli.compose import compose_config
from fedunlearn.commands.cli.main import main
from fedunlearn.commands.context import Invocation, open_context
from fedunlearn.commands.experiments import EXPERIMENT_OPTIONS
from fedunlearn.commands.setup.preflight import prepare_federation, resolve_request
from fedunlearn.commands.setup.unlearning_context import build_unlearning_context
from fedunlearn.commands.train import ensure_trained
from fedunlearn.core import atomic
from fedunlearn.federation.server.record_index import RecordIndex
from fedunlearn.storage.run_directory import RunDirectory

FEATURE_COUNT, CLASS_COUNT = 9, 4
CLIENT_NAMES = ("east", "north", "west")


def make_blobs(count, seed, first_number=0):
    """Return four Gaussian classes. The last feature counts up from `first_number`, or is 0."""
    generator = np.random.default_rng(seed)
    y = generator.permutation(count) % CLASS_COUNT
    x = (generator.normal(size=(count, FEATURE_COUNT)) + 3 * np.eye(FEATURE_COUNT)[y]).astype(
        "float32"
    )
    x[:, -1] = first_number + np.arange(count) if first_number else 0
    return x, y


def write_clients(directory, names=CLIENT_NAMES, rows=300, ids=True, numbered=False):
    """Write client and test files into `directory`, and return the overrides that name them.

    Client k has the ids `r0`, `r1`, ... If `numbered`, its row numbers start at 1000 * (k + 1).
    """
    (directory / "clients").mkdir(parents=True)
    for index, name in enumerate(names):
        x, y = make_blobs(rows, index, 1000 * (index + 1) if numbered else 0)
        extra = {"id": np.array([f"r{n}" for n in range(rows)])} if ids else {}
        np.savez(directory / "clients" / f"{name}.npz", x=x, y=y, **extra)
    x, y = make_blobs(400, 99)
    np.savez(directory / "test.npz", x=x, y=y)
    return [
        "data=files",
        f"data.path={directory / 'clients'}",
        f"data.test={directory / 'test.npz'}",
    ]


def write_noisy_clients(directory, noise=0.15):
    """Write clients with noise features and random labels, which a network memorizes."""
    (directory / "clients").mkdir()
    paths = [directory / "clients" / f"{name}.npz" for name in CLIENT_NAMES] + [
        directory / "test.npz"
    ]
    for seed, path in enumerate(paths):
        generator, count = np.random.default_rng(seed), 4000 if path.stem == "test" else 1500
        x, y = make_blobs(count, seed)
        x[y == 2, 1] += 5  # class 2 overlaps class 1
        x = np.hstack([1.3 * x, generator.normal(size=(count, 60)).astype("float32")])
        np.savez(
            path, x=x, y=np.where(generator.random(count) < noise, generator.permutation(y), y)
        )
    data = ["data=files", f"data.path={directory / 'clients'}", f"data.test={paths[-1]}"]
    return [*data, "data.holdout=0.3", "train.rounds=30", "+model.hidden=[256]"]


@contextlib.contextmanager
def open_unlearning_context(directory, *overrides):
    """Train a run, and yield the command context and the `UnlearningContext` of its request."""
    config = compose_config([f"dir={directory}", "engine=inline", *overrides], "conf")
    with open_context(Invocation("compare", *config), EXPERIMENT_OPTIONS) as context:
        federation = prepare_federation(context, [])
        ensure_trained(context, federation)
        federation = federation.with_scope(
            records=RecordIndex.from_directory(context.run.directory)
        )
        yield context, build_unlearning_context(context, resolve_request(context, federation, []))


@contextlib.contextmanager
def record_crash_snapshots(run, directory, monkeypatch):
    """Yield a list of copies of `run`, one before each rename or deletion, as after a crash."""
    snapshots = []

    def add_snapshot(operation):
        def wrapper(*args, **kwargs):
            snapshots.append(run.copy_to(directory / f"snapshot-{len(snapshots)}"))
            return operation(*args, **kwargs)

        return wrapper

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", add_snapshot(Path.replace))
        patch.setattr(atomic, "_delete", add_snapshot(atomic._delete))
        yield snapshots


def rewrite_npz(path, transform):
    """Replace the arrays of the .npz file `path` by `transform(arrays)`."""
    with np.load(path) as file:
        arrays = transform(dict(file))
    np.savez(path, **arrays)


def select_custom_model(name):
    """Return the overrides that select the model `name` of `tests.models`."""
    return ["model=custom", f"model._target_=tests.models.{name}"]


@dataclass
class CommandResult:
    """The exit code of a command, and its standard output and error as one text."""

    exit_code: int
    text: str

    def assert_error(self, error_code, *values):
        """Assert that the output has `error_code`, and names each of `values`."""
        for expected in (f"[{error_code}]", *values):
            assert expected in self.text, f"{expected!r} is not in:\n{self.text}"


def run_command(*arguments, expect=0):
    """Run the command line, and assert the exit code `expect` unless it is None."""
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        code = main([str(argument) for argument in arguments])
    assert expect is None or code == expect, output.getvalue()
    return CommandResult(code, output.getvalue())


@dataclass
class Run:
    """A run directory. Calling it runs a command on that directory."""

    path: Path

    def __call__(self, name, *arguments, expect=0):
        return run_command(name, f"dir={self.path}", *arguments, expect=expect)

    def train(self, *arguments, expect=0):
        return self("train", "engine=inline", "train.rounds=4", *arguments, expect=expect)

    @property
    def model(self):
        return (self.path / "model.safetensors").read_bytes()

    @property
    def ledger(self):
        return [json.loads(line) for line in (self.path / "ledger.jsonl").read_text().splitlines()]

    @property
    def state(self):
        return self.model, self.ledger

    @property
    def recovered_state(self):
        with RunDirectory(self.path).acquire_lock():
            return self.state

    @property
    def manifest(self):
        return json.loads((self.path / "run.json").read_text())

    @property
    def results(self):
        models = json.loads((self.path / "metrics.json").read_text())["models"]
        return {model["name"]: model for model in models}

    def read_receipt(self, number):
        return (self.path / f"receipt-{number}.html").read_text()

    def copy_to(self, directory):
        """Return a copy of the run in `directory`. It reads the same data files."""
        return Run(shutil.copytree(self.path, directory))

    def write_samples(self, *lines):
        """Write the `client,id` lines to a CSV file, and return the override that names it."""
        path = self.path.parent / "samples.csv"
        path.write_text("\n".join(["client,id", *lines]), encoding="utf-8")
        return f"request.samples={path}"


def copy_run_with_data(source, destination):
    """Copy the directory `source`, with a run in `run/` and its data files, and return that run."""
    shutil.copytree(source, destination, dirs_exist_ok=True)
    # The manifest's checksum excludes the paths of the data.
    manifest_path = destination / "run/run.json"
    manifest_path.write_text(manifest_path.read_text().replace(str(source), str(destination)))
    return Run(destination / "run")
