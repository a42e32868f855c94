"""FedEraser (Liu et al., 2021): replay stored rounds, with directions from short new ones."""

from dataclasses import replace
from typing import TYPE_CHECKING

from fedunlearn.core.config.fields import PositiveFraction
from fedunlearn.core.config.method_registry import register_method
from fedunlearn.unlearning.methods.interface import Method, MethodResult

if TYPE_CHECKING:
    from fedunlearn.numerics.models.weights import Weights
    from fedunlearn.unlearning.methods.context import UnlearningContext


@register_method
class FedEraser(Method):
    name: str = "federaser"
    calibration: PositiveFraction = 0.5  # a replayed round's epochs, as a fraction of train.epochs
    needs_history = True

    def unlearn(self, job: UnlearningContext) -> MethodResult:
        """Replay each stored round, with the stored step length and a newly trained direction."""
        from fedunlearn.federation.server.training import Training

        federation, weights = job.federation, job.initial
        epochs, clients = federation.train.epochs * self.calibration, federation.clients
        config = replace(federation.train, epochs=epochs, quorum=1.0)
        strategy = Training(federation, config, job.draw_seed(self.name))
        unaffected_clients = [name for name in clients.training_clients if not clients[name].forget]
        with federation.progress.stage("Replaying", len(job.history.rounds)) as advance:
            for round_number in job.history.rounds:
                # Round 1 starts at the initial weights, so these stored models need no calibration.
                if round_number == 1 and (mean := _average_stored(job, 1, unaffected_clients)):
                    weights = weights | mean
                elif mean := _average_stored(job, round_number, clients.training_clients):
                    stored_start = job.history.read_start_weights(round_number)
                    calibrated = next(strategy.iterate_rounds(weights, first_round=round_number))
                    for name in job.parameters:
                        direction = calibrated[name] - weights[name]
                        step_length = mean[name].dist(stored_start[name])
                        scale = step_length / direction.norm().clamp(min=1e-12)
                        calibrated[name] = weights[name] + scale * direction
                    weights = calibrated
                advance()
        return MethodResult(weights)


def _average_stored(job: UnlearningContext, round_number: int, client_names: list[str]) -> Weights:
    """Average the clients' stored models, without their outdated data set statistics."""
    from fedunlearn.federation.server.aggregation import sum_replies
    from fedunlearn.messages import Update
    from fedunlearn.numerics.models.encoding import STATISTICS

    mean = sum_replies(job.history.read_updates(round_number, client_names), Update).compute_mean(
        job.initial
    )
    return {name: tensor for name, tensor in mean.items() if name not in STATISTICS}
