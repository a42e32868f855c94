"""A rare disease: one logit, balanced class weights, and a little label smoothing."""

from sklearn.datasets import make_classification
from torch import nn

import fedunlearn

x, y = make_classification(4000, weights=[0.95], random_state=0)
clients = {name: (x[index::4], y[index::4]) for index, name in enumerate(["east", "north", "west"])}
model = nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 1))
task = {"class_weights": "balanced", "label_smoothing": 0.05}

run = fedunlearn.Run(model, clients, test=(x[3::4], y[3::4]), task=task)
run.train(rounds=15, lr=0.01)
result = run.forget(clients=["north"])
print(result, result.table.retain_test_balanced_accuracy, sep="\n")
