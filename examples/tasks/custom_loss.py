"""A custom loss: the Poisson deviance, for counts."""

import numpy as np
import torch

import fedunlearn


def deviance(log_rates, counts):
    """Return one loss for each row."""
    return 2 * (log_rates.exp() - counts * log_rates - counts + torch.xlogy(counts, counts))


generator = np.random.default_rng(0)
x = generator.normal(size=(2000, 8))
y = generator.poisson(np.exp(1 + 0.5 * x[:, 0] - 0.3 * x[:, 1])).astype(float)
clients = {name: (x[index::4], y[index::4]) for index, name in enumerate(["east", "north", "west"])}

run = fedunlearn.Run(
    {"name": "mlp", "hidden": [16]}, clients, test=(x[3::4], y[3::4]), task=deviance
)
run.train(rounds=10, optimizer="adam", lr=0.01)
result = run.forget(clients=["north"])
print(result, result.table.retain_test_loss, sep="\n")
