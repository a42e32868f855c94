"""The app's model, data and training. This module does not depend on fedunlearn."""

import random

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 16, 3, padding=1)
        self.hidden, self.out = nn.Linear(16 * 4 * 4, 64), nn.Linear(64, 10)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.conv(x)), 2).view(-1, 16 * 4 * 4)
        return self.out(F.relu(self.hidden(x)))


def load_data(partition_id, partition_count):
    digits = load_digits()
    images = torch.tensor(digits.images[:, None] / 8 - 1).float()
    items = [{"img": x, "label": y} for x, y in zip(images, digits.target, strict=True)]
    random.Random(0).shuffle(items)
    items = items[partition_id::partition_count]
    train_count = len(items) * 4 // 5
    return DataLoader(items[:train_count], 32, shuffle=True), DataLoader(items[train_count:], 32)


def train(net, loader, epoch_count, lr):
    optimizer, total_loss = torch.optim.SGD(net.parameters(), lr, momentum=0.9), 0.0
    net.train()
    for _ in range(epoch_count):
        for batch in loader:
            optimizer.zero_grad()
            loss = F.cross_entropy(net(batch["img"]), batch["label"])
            loss.backward()
            optimizer.step()
            total_loss += loss.item()
    return total_loss / (epoch_count * len(loader))
