"""Projected gradient ascent (Halimi et al., 2022), in a ball around the other clients' model."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from fedunlearn.core.config.fields import Count, Natural, Positive
from fedunlearn.core.config.method_registry import register_method
from fedunlearn.unlearning.methods.interface import Method, MethodResult

if TYPE_CHECKING:
    from fedunlearn.federation.client.site import Site
    from fedunlearn.messages import MethodStep, Update
    from fedunlearn.numerics.models.weights import Weights
    from fedunlearn.unlearning.methods.context import UnlearningContext

RANDOM_MODEL_COUNT = 10


@register_method
class Pga(Method):
    name: str = "pga"
    lr: Positive = 0.01
    clip: Positive = 5.0
    epochs: Count = 5
    distance: Positive = 2.2  # the squared distance from the client's last model at which it stops
    rounds: Natural = 3
    needs_history = True

    def unlearn(self, job: UnlearningContext) -> MethodResult:
        """Ascend on each target client, in a ball around the retained clients' last mean model."""
        from fedunlearn.federation.server.aggregation import sum_replies
        from fedunlearn.federation.server.transport import ReplySpec
        from fedunlearn.messages import Update

        federation, last_round = job.federation, job.federation.train.rounds
        retained_sum = sum_replies(
            job.history.read_updates(last_round, federation.clients.training_clients), Update
        )
        center = job.weights | retained_sum.compute_mean(job.weights)
        squared_distance_sum = sum(
            _compute_distance(_draw_random_parameters(job, index), center) ** 2
            for index in range(RANDOM_MODEL_COUNT)
        )
        radius = math.sqrt(squared_distance_sum / RANDOM_MODEL_COUNT / 3)
        seed = job.draw_seed(self.name)

        def run_ascent(client_name: str) -> Update:
            stored_updates = job.history.read_updates(last_round, [client_name])
            last_weights = job.weights | next((update.values for update in stored_updates), {})
            query = job.create_step(
                self,
                start_weights=center,
                last_parameters=federation.select_parameters(last_weights),
                radius=radius,
            )
            expected = ReplySpec(Update, job.parameters)
            replies = federation.query_each_client(
                replace(query, seed=seed), [client_name], expected
            )
            return dict(replies)[client_name]

        total = sum_replies(map(run_ascent, federation.clients.target_clients), Update)
        return MethodResult(job.relearn(center | total.compute_mean(center), self.rounds))

    def handle_step(self, site: Site, query: MethodStep) -> Update:
        """Ascend the loss on the forget rows, projecting each step into the ball."""
        import torch

        from fedunlearn.messages import Update
        from fedunlearn.numerics.models.batching import use_eval_mode_with_grad
        from fedunlearn.numerics.models.weights import get_trainable_parameters
        from fedunlearn.numerics.training.local import iterate_shuffled_batches
        from fedunlearn.numerics.training.optimizers import create_fused_optimizer, step_optimizer

        model, arguments = site.load(query.weights), query.decode_arguments(site.device)
        parameters, radius = get_trainable_parameters(model), arguments["radius"]
        center = {name: tensor.detach().clone() for name, tensor in parameters.items()}
        optimizer = create_fused_optimizer(
            torch.optim.SGD, parameters.values(), lr=self.lr, momentum=0.9
        )
        sample_indices, used_count = site.padded_forget(), 0
        batch_size = query.local_config.batch_size
        min_sample_count = site.protection.count_min_rows(sample_indices)
        with use_eval_mode_with_grad(model):
            for batch in iterate_shuffled_batches(
                sample_indices, batch_size, self.epochs, min_sample_count=min_sample_count
            ):
                (-site.compute_loss(model, batch)).backward()
                torch.nn.utils.clip_grad_norm_(parameters.values(), self.clip)
                step_optimizer(optimizer)
                if (center_distance := _compute_distance(parameters, center)) > radius:
                    for name, tensor in parameters.items():
                        tensor.detach().lerp_(center[name], 1 - radius / center_distance)
                used_count += len(batch)  # no entry of sample_indices repeats within an epoch
                distance = _compute_distance(parameters, arguments["last_parameters"])
                if distance**2 > self.distance and used_count >= min_sample_count:
                    break
        return Update(values=parameters, weight=len(site.forget))


def _draw_random_parameters(job: UnlearningContext, index: int) -> Weights:
    from fedunlearn.core.config.schema import SUPPLIED_MODEL
    from fedunlearn.core.seeds import derive_seed
    from fedunlearn.numerics.models.building import build_model, reinitialize_parameters
    from fedunlearn.numerics.models.weights import get_trainable_parameters

    spec = replace(job.federation.spec, seed=derive_seed(job.seed, index))
    if spec.name != SUPPLIED_MODEL:
        return get_trainable_parameters(build_model(spec))
    model = build_model(spec, job.federation.model)  # a copy, which ignores the seed
    reinitialize_parameters(model, spec.seed)
    return get_trainable_parameters(model)


def _compute_distance(parameters: Weights, reference: Weights) -> float:
    """Return the Euclidean distance over the tensors of `parameters`."""
    norms = (t.detach().dist(reference[name].to(t)) for name, t in parameters.items())
    return math.hypot(*map(float, norms))
