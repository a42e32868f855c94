"""Apps shaped like Flower's examples train and forget a client, with at most six added lines."""

import runpy
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch.utils.data import default_collate

from fedunlearn.numerics.models.adapter import extract_logits
from tests.flower_apps.harness import FIRST_NODE, NodeGrid, SmallApp

pytestmark = pytest.mark.integration
EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples" / "flower_app"


def count_added_lines(paths):
    return sum("# added" in line for path in paths for line in path.read_text().splitlines())


def compute_accuracy(model, loader):
    batch = (loader.collate_fn or default_collate)([*map(loader.dataset.__getitem__, range(48))])
    if isinstance(batch, list):
        return ((model(batch[0]) > 0.5) == batch[1]).float().mean()
    labels = batch.pop("label" if "label" in batch else "labels")
    outputs = model(**batch) if "input_ids" in batch else model(*batch.values())
    return (extract_logits(outputs).argmax(1) == labels).float().mean()


@pytest.mark.parametrize("name", ["personalized", "text", "tabular", "head_only"])
def test_app_trains_and_forgets_a_client(name, tmp_path):
    module = import_module(f"tests.flower_apps.apps.{name}")
    assert count_added_lines([Path(module.__file__)]) <= 6
    grid = NodeGrid(module.app)
    run = module.run_server(grid, tmp_path / "run").run(grid)
    (entry,) = run.ledger.to_dict("records")
    assert (entry["removal"], entry["request"]["clients"]) == ("exact", ["1"])
    assert not any("DataLoader" in note for note in entry["notes"])
    loaders = module.load_data(grid.contexts[FIRST_NODE])
    assert compute_accuracy(run.model, loaders[0] if isinstance(loaders, tuple) else loaders) > 0.8
    if name == "personalized":
        assert [list(context.state) for context in grid.contexts.values()] == [
            ["head"],
            [],
            ["head"],
        ]
        assert (tmp_path / "run-checkpoints" / "best-1.pt").exists() and not entry["unpurged"]


def test_quickstart_example_forgets_a_client_and_resumes_without_it(monkeypatch, run):
    monkeypatch.syspath_prepend(EXAMPLE_DIRECTORY)
    paths = [EXAMPLE_DIRECTORY / "app" / f"{name}_app.py" for name in ("client", "server")]
    assert count_added_lines(paths) <= 6
    client_app, server_app = (runpy.run_path(str(path))["app"] for path in paths)
    config = {"run-dir": str(run.path), "nodes": 3, "learning-rate": 0.05, "local-epochs": 1}
    grid = NodeGrid(client_app, run_config=config)
    for round_count, forget in ((4, "1"), (5, "")):
        config |= {"num-server-rounds": round_count, "forget": forget}
        server_app(grid, grid.contexts[FIRST_NODE])
    (entry,) = run.ledger
    assert entry["tally_after"]["right"] > 0.8 * entry["tally_after"]["held_out"] > 0
    assert run.manifest["cost"]["samples"] == (4 * 3 + 2) * 479


def test_watermarks_reach_the_embeddings_of_the_handlers_model(tmp_path):
    from tests.flower_apps.apps import text

    def record_embedding(module, inputs):
        if module.training and isinstance(module, type(model.bert.embeddings)):
            module.word_embeddings.register_forward_hook(compare_embedding)

    def compare_embedding(module, inputs, output):
        differences.append((output - module.weight[inputs[0]]).abs().max().item())

    model, differences, grid = text.build_model(), [], NodeGrid(text.app)
    with torch.nn.modules.module.register_module_forward_pre_hook(record_embedding):
        text.run_server(grid, tmp_path)
    assert differences and min(differences) > 0


class LightningApp(SmallApp):
    def build_model(self):
        import lightning

        class Classifier(lightning.LightningModule):
            def __init__(self, layers):
                super().__init__()
                self.layers, self.lr = layers, None

            def forward(self, x):
                return self.layers(x)

            def training_step(self, batch):
                rounds.append((self.lr, batch[0]))
                return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), self.lr)

        rounds = self.rounds
        return Classifier(super().build_model())

    def train_epoch(self, model, loader, lr):
        import lightning

        model.lr = lr
        lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True).fit(model, loader)


class TrainerApp(SmallApp):
    def train_epoch(self, model, loader, lr):
        import transformers

        class Trainer(transformers.Trainer):
            def compute_loss(self, model, inputs, **_):
                rounds.append((lr, inputs["x"]))
                return torch.nn.functional.cross_entropy(model(inputs["x"]), inputs["labels"])

        def collate_rows(rows):
            return dict(zip(("x", "labels"), default_collate(rows), strict=True))

        options = {"save_strategy": "no", "disable_tqdm": True, "remove_unused_columns": False}
        arguments = transformers.TrainingArguments(
            "unused",
            learning_rate=lr,
            num_train_epochs=1,
            per_device_train_batch_size=32,
            use_cpu=True,
            **options,
        )
        rounds = self.rounds
        return Trainer(model, arguments, collate_rows, loader.dataset).train()


@pytest.mark.parametrize("app_class", [LightningApp, TrainerApp])
def test_trainer_excludes_forgotten_rows_in_handler_and_step(app_class, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    app = app_class()
    app.start(strategy := app.wrap(tmp_path / "run"), 1, eta=0.01)
    assert app.count_uses(0, 5) == 1 and not (app.rounds[0][1][0] == app.inputs).any()
    app.rounds.clear()
    strategy.forget(app.grid, samples={"0": [5]}, accept=True)
    assert app.count_uses(1, 5) == 1
    strategy.forget(app.grid, clients=["2"], method={"name": "finetune", "rounds": 1}, accept=True)
    assert (app.count_uses(0, 5), app.count_uses(1, 5), app.count_uses(2, 5)) == (0, 2, 1)
    assert not any("DataLoader" in note for note in strategy.run(app.grid).ledger.notes[0])
