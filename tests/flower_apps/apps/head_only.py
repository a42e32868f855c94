"""Shaped like flowertune-vit: only the head is exchanged, and PIL images are augmented."""

import torch
from flwr.app import ArrayRecord, ConfigRecord
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from torch import nn
from torch.utils.data import DataLoader
from torchvision.models import VisionTransformer
from torchvision.transforms import v2

import fedunlearn  # added
from tests.flower_apps.harness import build_reply, make_images

app = ClientApp()
augment_image = v2.Compose(
    [v2.RandomHorizontalFlip(), v2.ToImage(), v2.ToDtype(torch.float32, True)]
)


class Photos:
    def __init__(self, seed):
        images, self.labels = make_images(seed, 48)
        self.photos = [v2.functional.to_pil_image(image.clamp(0, 1)) for image in images]

    def __len__(self):
        return len(self.photos)

    def __getitem__(self, index):
        return {"image": augment_image(self.photos[index]), "label": int(self.labels[index])}


def build_model():
    with torch.random.fork_rng():
        torch.manual_seed(0)  # stands for pretrained weights
        model = VisionTransformer(8, 4, 1, 2, 32, 32)
    model.heads[-1] = nn.Linear(32, 3)
    return model


def load_data(context):
    return DataLoader(Photos(context.node_config["partition-id"]), 16, shuffle=True)


@app.train()
def train_model(message, context):
    model, loader = build_model().requires_grad_(False), load_data(context)
    head = model.heads.requires_grad_(True)
    head.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.Adam(head.parameters(), message.content["config"]["learning-rate"])
    for batch in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
        optimizer.step()
    return build_reply(message, head.state_dict(), num_examples=len(loader.dataset))


fedunlearn.add_unlearning(app, model=build_model(), data=load_data)  # added


def run_server(grid, run_directory):
    model, strategy = build_model(), FedAvg(fraction_train=0.7, fraction_evaluate=0)
    strategy = fedunlearn.wrap_strategy(strategy, model=model, dir=run_directory, nodes=3)  # added
    config = ConfigRecord({"learning-rate": 0.05})
    strategy.start(grid, ArrayRecord(model.heads.state_dict()), 3, train_config=config)
    strategy.forget(grid, clients=["1"])  # added
    return strategy
