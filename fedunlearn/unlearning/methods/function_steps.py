"""Run a user's function on a client's forget rows or retained rows."""

import torch
from torch import Tensor

from fedunlearn.core.config.user_functions import load_user_function
from fedunlearn.federation.client.site import Site
from fedunlearn.messages import ForgetStep, FunctionStep, RetainedStep, Update
from fedunlearn.numerics.models.batching import use_eval_mode_with_grad
from fedunlearn.numerics.models.weights import Weights, get_trainable_parameters


def handle_forget_step(site: Site, query: ForgetStep) -> Update:
    """Answer `Job.on_holders`, from the forget rows and their padding."""
    site.policy.require_allowed(query.function)
    parameters = _call_function(site, query, site.padded_forget())
    return Update(values=parameters, weight=len(site.forget))


def handle_retained_step(site: Site, query: RetainedStep) -> Update:
    """Answer `Job.run_on_retained`, from the retained rows in random order."""
    site.policy.require_allowed(query.function)
    sample_indices = site.resample_indices(site.retained, query.seed)
    sample_indices = sample_indices[torch.randperm(len(sample_indices))]
    site.partition.record_training()
    return Update(values=_call_function(site, query, sample_indices), weight=len(site.retained))


def _call_function(site: Site, query: FunctionStep, sample_indices: Tensor) -> Weights:
    """Call `query.function` on these rows, and return the model's trainable parameters."""
    site.protection.require_minimum(sample_indices)
    model = site.load(query.weights)
    batches = [
        (site.transform(inputs), targets.to(site.device))
        for inputs, targets in site.iterate_batches(sample_indices, query.local_config.batch_size)
    ]
    with use_eval_mode_with_grad(model):
        load_user_function(query.function)(model, batches, **query.decode_arguments(site.device))
    return get_trainable_parameters(model)
