import gc

import pytest
import torch
from hypothesis import settings

from tests.federations import Run, copy_run_with_data, select_custom_model, write_clients

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)
gc.set_threshold(200_000, 20, 20)
# Files that mostly wait for other processes alternate with files that compute.
SLOWEST_FILES = (
    "deployment/test_consortium.py",
    "test_docs.py",
    "engines/test_flwr_run.py",
    "experiments/test_known_models.py",
    "engines/test_ray.py",
    "deployment/test_setup.py",
    "methods/test_salsa.py",
    "engines/test_cluster.py",
    "cli/test_command_line.py",
    "tasks/test_tasks.py",
    "data/test_tables.py",
    "privacy/test_differential_privacy.py",
    "privacy/test_differences_of_totals.py",
    "methods/test_shrink_relearn.py",
    "serving/test_export.py",
)


def pytest_collection_modifyitems(items):
    """Run the slowest files first, so that no worker is still busy with one at the end."""
    ranks = {f"tests/{path}": rank for rank, path in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.nodeid.partition("::")[0], len(ranks)))


def pytest_collection_finish():
    """Exclude the imported modules from garbage collection, so that a full collection is fast."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def isolate_signing_key(tmp_path_factory):
    """Keep the default signing key out of the user's home directory, in subprocesses too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDUNLEARN_HOME", str(tmp_path_factory.mktemp("fedunlearn-home")))
        yield


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def disable_charts(request, monkeypatch):
    """Drawing takes most of a small command's time, so only tests marked `charts` do it."""
    if not request.node.get_closest_marker("charts"):
        monkeypatch.setattr("fedunlearn.reporting.result_files.draw_charts", lambda models: [])


@pytest.fixture(autouse=True)
def disable_strategy_poll_delay(monkeypatch):
    """Flower's `Strategy.start` sleeps 1 s between pulls, and `InlineGrid` returns one reply."""
    monkeypatch.setattr("flwr.serverapp.strategy.strategy_utils.sleep", lambda seconds: None)


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "run")


@pytest.fixture
def data(tmp_path):
    return write_clients(tmp_path)


@pytest.fixture(scope="session")
def template_directories():
    """The directories of the runs that `copy_trained_run` has trained, by its arguments."""
    return {}


@pytest.fixture
def copy_trained_run(request, tmp_path, tmp_path_factory, template_directories):
    """A function that copies a trained run and its data files into `tmp_path`, and returns it.

    It takes the overrides of `train` and the options of `write_clients`, and trains each
    combination once per session. Call it before patching anything that training uses.
    """

    def copy_run(*overrides, **client_options):
        has_charts = bool(request.node.get_closest_marker("charts"))
        key = overrides, frozenset(client_options.items()), has_charts
        if key not in template_directories:
            directory = tmp_path_factory.mktemp("template")
            Run(directory / "run").train(*write_clients(directory, **client_options), *overrides)
            template_directories[key] = directory
        return copy_run_with_data(template_directories[key], tmp_path)

    return copy_run


@pytest.fixture
def trained(data, copy_trained_run):
    """A trained run on the files of `data`. A test may change both."""
    return copy_trained_run(*select_custom_model("build_mlp"))


@pytest.fixture(autouse=True)
def isolate_flower_home(tmp_path_factory, monkeypatch):
    """A node without a configured state directory keeps its state in FLWR_HOME."""
    monkeypatch.setenv("FLWR_HOME", str(tmp_path_factory.mktemp("flower")))
