"""The curvature of the retained rows, and the effective step size of a training round."""

import math
from typing import ClassVar

import numpy as np
import torch

from fedunlearn.core.config.fields import define_record
from fedunlearn.core.seeds import derive_seed
from fedunlearn.federation.client.site import Site
from fedunlearn.federation.server.training import build_local_config
from fedunlearn.federation.server.transport import ReplySpec, find_tensor_error
from fedunlearn.messages import KroneckerFactors, Query
from fedunlearn.numerics.curvature.kronecker import compute_kronecker_factors, get_factor_shapes
from fedunlearn.numerics.curvature.spectrum import Spectrum
from fedunlearn.numerics.generators import create_generator
from fedunlearn.numerics.models.weights import Weights
from fedunlearn.unlearning.methods.context import UnlearningContext
from fedunlearn.unlearning.methods.shrink_relearn.settings import ShrinkRelearnSettings


@define_record
class Factorize(Query):
    """Request the Kronecker factors of the retained rows' curvature at `weights`."""

    kind: ClassVar[str] = "query.factors"
    ledger_name: ClassVar[str] = "Factorise"
    accepts_features: ClassVar[bool] = True
    weights: Weights
    fraction: float  # of the retained rows to use
    temperature: float
    seed: int


def handle_factorize(site: Site, query: Factorize) -> KroneckerFactors:
    """Sum the Kronecker factors over a subsample of a client's retained rows."""
    sample_indices = site.protection.subsample_indices(
        site.resample_indices(site.retained), query.fraction
    )
    model = site.load(query.weights)
    sums, evidence, weight = Weights(), 0.0, len(site.retained) / len(sample_indices)
    for inputs, targets in site.iterate_batches(sample_indices, 4096):
        factors = compute_kronecker_factors(model, inputs, targets, query.temperature, site.task)
        sums = {key: values.add_(sums[key]) for key, values in factors.items()} if sums else factors
        evidence += site.task.estimate_label_count(targets)
    return KroneckerFactors(sums=sums, weight=weight, evidence=weight * evidence)


def estimate_retained_spectrum(job: UnlearningContext, settings: ShrinkRelearnSettings) -> Spectrum:
    """Estimate the curvature at `job.weights`, from a subsample of clients and of their rows."""
    federation = job.federation
    parameters = job.parameters
    training_clients = job.federation.clients.training_clients
    order = torch.randperm(len(training_clients), generator=create_generator(job.seed, "factors"))
    # Masked counts are exact only over all clients, and a subset's total would locate a subject.
    client_count = None if federation.clients.has_masked_counts else settings.factor_clients
    client_names = [training_clients[index] for index in sorted(order[:client_count].tolist())]
    row_count = sum(federation.clients[name].retained for name in client_names)
    query = Factorize(
        weights=job.weights,
        fraction=settings.factor_rows / row_count,
        temperature=settings.temperature,
        seed=derive_seed(job.seed, "factors"),
    )

    def find_factor_error(reply: KroneckerFactors) -> str | None:
        expected: Weights = {}
        for name, tensor in parameters.items():
            shapes = get_factor_shapes(name, tensor)
            output_key = f"{name}/rows" if f"{name}/rows" in reply.sums else f"{name}/outputs"
            is_factored = f"{name}/inputs" in reply.sums.keys() & shapes.keys()
            keys = [output_key, f"{name}/inputs"] if is_factored else [name]
            expected |= {key: torch.zeros(()).expand(shapes[key]) for key in keys}
        return find_tensor_error(reply.sums, expected)

    total = federation.aggregate_replies(
        query, client_names, ReplySpec(KroneckerFactors, validator=find_factor_error)
    )
    evidence = max(1.0, round(total.evidence / row_count, 2))
    means = {key: sums / row_count for key, sums in total.sums.items()}
    return Spectrum(means, parameters, evidence)


def count_factor_values(job: UnlearningContext) -> int:
    """Return the approximate number of values in one client's `KroneckerFactors`."""
    all_shapes = [list(get_factor_shapes(name, t).values()) for name, t in job.parameters.items()]
    return sum(math.prod(shape) for shapes in all_shapes for shape in shapes[1:3] or shapes)


def compute_effective_step_size(job: UnlearningContext) -> float | None:
    """Return the weight change in one round at `train.lr`, for a constant gradient of 1.

    Only the built-in SGD step has a closed form. For any other it returns None.
    """
    local_config, clients = build_local_config(job.federation.train), job.federation.clients
    if local_config.optimizer != "sgd" or clients.select_names(
        lambda metadata: metadata.has_custom_step
    ):
        return None
    row_counts = [clients[name].retained for name in clients.training_clients]
    return float(
        np.average(
            list(map(local_config.compute_effective_step_size, row_counts)), weights=row_counts
        )
    )


def measure_effective_step_size(update: Weights, gradient: Weights) -> float:
    """Return the median of |update / gradient|, since Adam scales each coordinate differently."""
    ratios = torch.cat([(update[name] / t).abs()[t != 0] for name, t in gradient.items()])
    return float(ratios.median()) if len(ratios) else 0.0
