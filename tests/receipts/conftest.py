import shutil

import pytest

from tests.federations import Run, select_custom_model, write_clients


@pytest.fixture(scope="session")
def signed_template(tmp_path_factory):
    """A run that has forgotten two ids and then a client. `before.safetensors` is beside it."""
    directory = tmp_path_factory.mktemp("receipts")
    run = Run(directory / "study")
    run.train(*write_clients(directory, rows=120), *select_custom_model("build_mlp"))
    (directory / "before.safetensors").write_bytes(run.model)
    samples = run.write_samples("east,r101", "west,r102")
    run("forget", samples, "method=retrain", "request.ticket=DPO-1 for r101", "accept=true")
    run("forget", "request.clients=[east]", "method=retrain", "accept=true")
    return run


@pytest.fixture
def signed(signed_template, tmp_path):
    """A copy of `signed_template`. Its data files are shared, so do not change them."""
    return Run(shutil.copytree(signed_template.path, tmp_path / "study"))
