"""An in-process Grid whose nodes keep their contexts, and a small configurable Flower app."""

from itertools import count

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedunlearn
from fedunlearn.messages import serialization

FIRST_NODE = 10
FEATURE_COUNT, TRAIN_COUNT, VALIDATION_COUNT = 24, 96, 32


class NodeGrid(Grid):
    """Calls `app` as each message is pushed, and turns an exception into an error reply."""

    run = None

    def __init__(self, app, node_count=3, run_config=None):
        self.app, self.replies, self.message_ids = app, {}, count()
        self.contexts = {
            FIRST_NODE + index: Context(
                1,
                FIRST_NODE + index,
                {"partition-id": index, "num-partitions": node_count},
                RecordDict(),
                run_config or {},
            )
            for index in range(node_count)
        }

    def set_run(self, run):
        self.run = run

    def create_message(self, content, message_type, dst_node_id, group_id, ttl=None):
        return Message(content, dst_node_id, message_type)

    def get_node_ids(self):
        return list(self.contexts)

    def push_messages(self, messages):
        replies = {}
        for message in messages:
            message_id = serialization.assign_message_id(message, next(self.message_ids))
            try:
                replies[message_id] = self.app(message, self.contexts[message.metadata.dst_node_id])
            except Exception as error:
                replies[message_id] = Message(Error(2, repr(error)), reply_to=message)
        self.replies |= replies
        return list(replies)

    def pull_messages(self, message_ids):
        return [self.replies.pop(message_id) for message_id in list(message_ids)]

    def send_and_receive(self, messages, *, timeout=None):
        return self.pull_messages(self.push_messages(messages))


def make_images(seed, count):
    """Return noisy 8×8 images in which the channel of the label is brighter, and the labels."""
    images = 0.4 * torch.rand(count, 3, 8, 8, generator=torch.Generator().manual_seed(seed))
    labels = torch.arange(count) % 3
    images[torch.arange(count), labels] += 0.5
    return images, labels


def build_reply(message, state_dict, **metrics):
    metric_record = MetricRecord({key.replace("_", "-"): value for key, value in metrics.items()})
    content = RecordDict({"arrays": ArrayRecord(state_dict), "metrics": metric_record})
    return Message(content, reply_to=message)


class SmallApp:
    """Three nodes with Gaussian rows. Subclasses replace one part. `rounds` logs each step."""

    class_count = 3

    def __init__(self, app_mods=None, handler_mods=None, **options):
        generator = torch.Generator().manual_seed(0)
        row_count = TRAIN_COUNT + VALIDATION_COUNT
        self.inputs = torch.randn(3, row_count, FEATURE_COUNT, generator=generator)
        self.rounds, self.client_app = [], ClientApp(mods=app_mods)
        self.client_app.train(mods=handler_mods)(self.handle_train)
        options = {"data": self.load_data, "train": self.train_epoch} | options
        fedunlearn.add_unlearning(self.client_app, model=self.build_model(), **options)
        self.grid = NodeGrid(self.client_app)

    def build_model(self):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            layers = nn.Linear(FEATURE_COUNT, 32), nn.ReLU(), nn.Linear(32, self.class_count)
        return nn.Sequential(*layers)

    def build_dataset(self, x):
        return TensorDataset(x, x[:, : self.class_count].argmax(1))

    def load_data(self, context):
        x = self.inputs[context.node_config["partition-id"]]
        training_set, validation_set = map(self.build_dataset, x.split(TRAIN_COUNT))
        return DataLoader(training_set, 32), DataLoader(validation_set, 32)

    def compute_loss(self, outputs, labels):
        return nn.functional.cross_entropy(outputs, labels)

    def train_epoch(self, model, loader, lr):
        optimizer, batches = torch.optim.SGD(model.parameters(), lr), []
        for x, y in loader:
            batches.append(x)
            optimizer.zero_grad()
            self.compute_loss(model(x), y).backward()
            optimizer.step()
        self.rounds.append((lr, torch.cat(batches)))

    def handle_train(self, message, context):
        model, (loader, _) = self.build_model(), self.load_data(context)
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        self.train_epoch(model, loader, message.content["config"]["eta"])
        return build_reply(message, model.state_dict(), num_examples=len(loader.dataset))

    def wrap(self, directory, strategy=None, **options):
        strategy, model = strategy or FedAvg(fraction_evaluate=0), self.build_model()
        return fedunlearn.wrap_strategy(strategy, model=model, dir=directory, nodes=3, **options)

    def start(self, strategy, round_count, eta=0.2, **options):
        return strategy.start(
            grid=self.grid,
            initial_arrays=ArrayRecord(self.build_model().state_dict()),
            num_rounds=round_count,
            train_config=ConfigRecord({"eta": eta}),
            **options,
        )

    def pop_rates(self):
        rates = [lr for lr, _ in self.rounds]
        self.rounds.clear()
        return rates

    def count_uses(self, node_index, row_index):
        """Count the logged steps on a row, which a watermark moves only slightly."""
        row = self.inputs[node_index, row_index]
        return sum(int(((x - row).norm(dim=1) < 2).sum()) for _, x in self.rounds)
