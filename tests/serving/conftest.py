"""One trained run on a table with every kind of column."""

import pytest

import fedunlearn
from tests.serving.tables import make_table


@pytest.fixture(scope="session")
def table_run(tmp_path_factory):
    """A run that has forgotten `west`, the only client with the ward `Isolation`."""
    directory = tmp_path_factory.mktemp("serving")
    (directory / "clients").mkdir()
    for seed, name in enumerate(("east", "north", "west")):
        table = make_table(120, seed)
        if name == "west":
            table.loc[:40, "ward"] = "Isolation"
        table.to_csv(directory / "clients" / f"{name}.csv", index=False)
    data = {"name": "files", "path": directory / "clients", "label": "outcome", "id": "Patient"}
    data["categories"] = ["grade"]
    run = fedunlearn.Run(dir=directory / "run", data=data, engine="inline")
    run.train(rounds=3)
    run.forget(clients=["west"], accept=True)
    return run
