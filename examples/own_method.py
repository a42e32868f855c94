"""A custom method: gradient ascent on the forget rows, and then rounds on retained data."""

import torch
import torch.nn.functional as F


def unlearn(job, lr=0.05, rounds=2):
    """Run on the server, and return the new weights by name."""
    return job.relearn(job.on_holders(ascend, lr=lr), rounds)


def ascend(model, batches, lr):
    """Run gradient ascent on a client's forget rows."""
    optimizer = torch.optim.SGD(model.parameters(), lr, maximize=True)
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
