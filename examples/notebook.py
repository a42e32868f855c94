"""Train on a dict of datasets, and then forget one client."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset, random_split

import fedunlearn

torch.manual_seed(0)
x, y = load_digits(return_X_y=True)
dataset = TensorDataset(torch.tensor(x / 16).float(), torch.tensor(y))
north, south, east, test = random_split(dataset, [0.3, 0.3, 0.2, 0.2])
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

run = fedunlearn.Run(model, {"north": north, "south": south, "east": east}, test=test)
run.train(rounds=40, lr=0.1)
result = run.forget(clients=["east"])
print(result, result.table, sep="\n")
model = run.model
