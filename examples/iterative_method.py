"""An iterative method after SCRUB (Kurmanji et al., 2023), registered as `method=scrub`.

Each iteration ascends the loss on the forget rows, and then descends it on the retained rows,
with a penalty on the distance from the original weights.
"""

import torch
import torch.nn.functional as F

import fedunlearn


@fedunlearn.register_method
class Scrub(fedunlearn.Method):
    name: str = "scrub"
    iterations: int = 3
    lr: float = 0.05
    penalty: float = 0.1
    relearn_lr: float = 0.01

    def unlearn(self, job):
        """Run on the server. Each call to the clients has a new seed."""
        weights = job.weights
        arguments = {"anchor": job.parameters, "lr": self.lr, "penalty": self.penalty}
        for _ in range(self.iterations):
            weights = job.on_holders(run_epoch, start_weights=weights, sign=-1, **arguments)
            weights = job.run_on_retained(run_epoch, start_weights=weights, sign=1, **arguments)
        weights = job.relearn(weights, rounds=1, lr=self.relearn_lr)
        return fedunlearn.MethodResult(weights, details={"iterations": self.iterations})


def run_epoch(model, batches, anchor, sign, lr, penalty):
    """Run on a client: minimize `sign * loss + penalty / 2 * |parameters - anchor|²`."""
    parameters = {name: model.get_parameter(name) for name in anchor}
    optimizer = torch.optim.SGD(parameters.values(), lr)
    for inputs, targets in batches:
        squared_distance = sum((parameters[name] - anchor[name]).square().sum() for name in anchor)
        optimizer.zero_grad()
        (sign * F.cross_entropy(model(inputs), targets) + penalty / 2 * squared_distance).backward()
        optimizer.step()
