"""The time that `wrap_strategy` and `add_unlearning` add to the training of a Flower app."""

import logging
import time
from itertools import count
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from flwr.supercore.task_identity import TaskIdentity
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms

import fedunlearn
from benchmarks.scenarios import format_markdown
from fedunlearn.core.process_settings import override_environment
from fedunlearn.messages import serialization
from fedunlearn.runtime.engines.inline import InlineGrid

NODE_COUNT, ROW_COUNT, REPEAT_COUNT = 2, 1000, 2
ROUND_COUNTS = (10, 50)  # the validation before round one is a fixed cost
convert_image = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])


class Images:
    """Random 32×32 images, which are decoded on each access as in Flower's quickstart."""

    def __init__(self, seed, row_count):
        generator = np.random.default_rng(seed)
        self.pixels = generator.integers(0, 256, (row_count, 32, 32, 3), np.uint8)

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        return {"img": convert_image(Image.fromarray(self.pixels[index])), "label": index % 10}


def build_model():
    """Return a LeNet. A larger model makes the relative overhead smaller."""
    return nn.Sequential(
        *(nn.Conv2d(3, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


def load_data(context):
    """Return a node's training and validation loaders."""
    training_set, validation_set = Images(context.node_id, ROW_COUNT), Images(0, ROW_COUNT // 4)
    return DataLoader(training_set, 32, shuffle=True), DataLoader(validation_set, 32)


def handle_train(message, context):
    """Train for one epoch."""
    model, (loader, _) = build_model(), load_data(context)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(model.parameters(), message.content["config"]["lr"], 0.9)
    for batch in loader:
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(model(batch["img"]), batch["label"])).backward()
        optimizer.step()
    metrics = MetricRecord({"loss": loss.item(), "num-examples": len(loader.dataset)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


class ImmediateGrid(InlineGrid):
    """Returns all replies at the first pull, so that Flower's loop never sleeps."""

    def __init__(self, client_app):
        super().__init__(dict.fromkeys(map(str, range(NODE_COUNT))), 3600)
        self.client_app, self.messages, self.message_ids = client_app, {}, count()

    def push_messages(self, messages):
        pushed = {serialization.assign_message_id(m, next(self.message_ids)): m for m in messages}
        self.messages |= pushed
        return list(pushed)

    def pull_messages(self, message_ids):
        return [self.deliver_message(self.messages.pop(key)) for key in list(message_ids)]

    def deliver_message(self, message):
        node_id = message.metadata.dst_node_id
        return self.client_app(message, Context(1, node_id, {"name": node_id}, RecordDict(), {}))


def measure_training(settings, round_count):
    """Return the wall and CPU seconds of the app's training, unwrapped if `settings` is None."""
    with TemporaryDirectory() as directory, override_environment({"FLWR_HOME": directory}):
        start_times = np.array([time.perf_counter(), time.process_time()])
        app, model, strategy = ClientApp(), build_model(), FedAvg(fraction_evaluate=0)
        app.train()(handle_train)
        if settings is not None:
            fedunlearn.add_unlearning(app, model=model, data=load_data)
            options = {"dir": f"{directory}/run", "nodes": NODE_COUNT, "settings": settings}
            strategy = fedunlearn.wrap_strategy(strategy, model=model, **options)
        arrays, config = ArrayRecord(model.state_dict()), ConfigRecord({"lr": 0.01})
        strategy.start(ImmediateGrid(app), arrays, round_count, train_config=config)
        return np.array([time.perf_counter(), time.process_time()]) - start_times


def measure_variants(round_count):
    """Return a table with each variant's shortest times, and its overhead in percent."""
    variants = {"Flower alone": None, "Wrapped": {}, "`train.marks=0`": {"train": {"marks": 0}}}
    seconds = [
        [measure_training(settings, round_count) for settings in variants.values()]
        for _ in range(REPEAT_COUNT)
    ]
    table = {"Rounds": round_count, "App": list(variants)}
    for clock, times in zip(("Wall", "CPU"), np.min(seconds, 0).T, strict=True):
        table |= {f"{clock}, s": times, f"{clock} overhead, %": 100 * (times / times[0] - 1)}
    return pd.DataFrame(table)


def main(runner):
    """Yield the table, after one unmeasured run that pays for the imports."""
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    logging.getLogger("flwr").setLevel(logging.ERROR)
    measure_training({}, 1)
    table = pd.concat(map(measure_variants, ROUND_COUNTS))
    yield "flower_overhead", format_markdown(table.round(1))
