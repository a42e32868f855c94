"""A custom model. Run this file to train it outside fedunlearn, for `fedunlearn adopt`."""

import torch
from own_data import partitions
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader


def build(width=64):
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))


def main():
    torch.manual_seed(0)
    model = build()
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for _ in range(15):
        for x, y in DataLoader(ConcatDataset(partitions().values()), 64, shuffle=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x.float()), y).backward()
            optimizer.step()
    torch.save(model.state_dict(), "trained.pt")


if __name__ == "__main__":
    main()
