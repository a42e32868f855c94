import shutil

import pytest

from tests.federations import Run, select_custom_model, write_clients


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("storage")


@pytest.fixture
def trained(run, shared_directory):
    """A copy of a run that is trained once. Its data files are shared, so do not change them."""
    template = Run(shared_directory / "trained")
    if not template.path.exists():
        template.train(*write_clients(shared_directory), *select_custom_model("build_mlp"))
    shutil.copytree(template.path, run.path)
    return run
