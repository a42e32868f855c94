"""Shrink the model toward its initial weights, and relearn with Newton steps on the server.

A model generalizes with a few high-curvature directions of its loss, and memorizes single rows in
the many low-curvature ones. Shrinking resets the latter, and training on the retained rows restores
utility. No step reads the forget rows, so none ascends their loss.
"""

import math
from dataclasses import replace

from fedunlearn.core.seeds import derive_seed
from fedunlearn.federation.server.aggregation import AggregationSpec
from fedunlearn.federation.server.relearning import Relearning
from fedunlearn.messages import Train, Update
from fedunlearn.numerics.curvature.spectrum import Spectrum
from fedunlearn.numerics.models.weights import Weights
from fedunlearn.numerics.tasks.classification import CROSS_ENTROPY
from fedunlearn.unlearning.methods.context import UnlearningContext
from fedunlearn.unlearning.methods.shrink_relearn.curvature import (
    compute_effective_step_size,
    measure_effective_step_size,
)
from fedunlearn.unlearning.methods.shrink_relearn.settings import ShrinkRelearnSettings

FINAL_RATE_FACTORS = (0.5, 0.25, 0.25)  # decay reduces client drift
TYPICAL_CLASSIFIER_LOSS, TRUST_REGION_DIVISOR = 0.3, 4.0


class ShrinkingStrategy(Relearning):
    """Relearning that shrinks the model first, and adds a Newton step to each round's mean."""

    def __init__(
        self,
        job: UnlearningContext,
        settings: ShrinkRelearnSettings,
        spectrum: Spectrum,
        attempt_index: int = 0,
    ) -> None:
        schedule = [*[1.0] * settings.rounds, *FINAL_RATE_FACTORS][-settings.rounds :]
        lr_factors = [settings.rate * factor for factor in schedule]
        super().__init__(
            job.federation, lr_factors, derive_seed(job.seed, "auto", attempt_index), None
        )
        self.settings, self.spectrum = settings, spectrum
        self.step_size = compute_effective_step_size(job)
        self.trained_loss = job.trained_loss
        self.initial = {
            k: t.float() for k, t in job.federation.select_parameters(job.initial).items()
        }
        self.task = job.federation.task
        directions = settings.directions * job.federation.clients.retained_rows * spectrum.evidence
        self.spectral_threshold = spectrum.find_threshold(directions)
        self.measures_step_size = self.step_size is None
        self.velocity, self.trust_radius = Weights(), settings.trust

    @property
    def threshold(self) -> float:
        """Return the eigenvalue below which a direction counts as low-curvature."""
        return max(
            self.spectral_threshold, self.settings.least_threshold / (self.step_size or math.inf)
        )

    @property
    def damping(self) -> float:
        """Return the term that the Newton step adds to each eigenvalue."""
        min_damping = self.settings.least_damping / (self.step_size or math.inf)
        return max(self.settings.damping * self.threshold, min_damping)

    def build_query(self, server_round: int) -> Train:
        """Return the training query, which asks for the gradient if the step size is measured."""
        needs_gradient = self.measures_step_size and server_round < self.config.rounds
        return replace(super().build_query(server_round), with_gradient=needs_gradient)

    def prepare_round(self, server_round: int, weights: Weights) -> AggregationSpec[Update]:
        """Shrink `weights` in the first `method.shrinkings` rounds, and have clients train them."""
        if server_round <= self.settings.shrinkings:
            weights = self.shrink_weights(weights)
        return super().prepare_round(server_round, weights)

    def apply_server_step(self, server_round: int, mean_weights: Weights) -> Weights:
        """Return the clients' mean plus a Newton step with momentum, except in the last round."""
        weights = super().apply_server_step(server_round, mean_weights)
        remaining_rounds = self.config.rounds - server_round
        # A lower loss than training ever reached comes only from memorizing the retained rows.
        if not remaining_rounds or self.records[-1].loss <= self.trained_loss:
            return weights
        lr_factor = self.lr_factors[server_round - 1]
        update = {k: (weights[k] - self.weights[k]).float() for k in self.initial}
        if self.measures_step_size:
            self.step_size = measure_effective_step_size(update, self.gradient) / lr_factor
            descent = {name: -gradient for name, gradient in self.gradient.items()}
        else:
            descent = {
                name: change / (lr_factor * (self.step_size or 1))
                for name, change in update.items()
            }
        if self._has_overshot(server_round, descent):
            self.velocity, self.trust_radius = {}, self.trust_radius / TRUST_REGION_DIVISOR
        # The last step is shorter, because only one low-rate round follows it.
        step = self.compute_newton_step(
            descent,
            self.trust_radius * self._get_loss_scale() / (2 if remaining_rounds == 1 else 1),
        )
        momentum = self.settings.momentum
        self.velocity = {k: step[k] + momentum * self.velocity.get(k, 0) for k in step}
        return _add_change(weights, weights, self.velocity)

    def _has_overshot(self, server_round: int, descent: Weights) -> bool:
        """Return whether the velocity opposes `descent`. SGD on a cross-entropy needs no test."""
        if server_round <= self.settings.shrinkings or (
            self.task == CROSS_ENTROPY and not self.measures_step_size
        ):
            return False
        return sum(float((t * descent[name]).sum()) for name, t in self.velocity.items()) < 0

    def _get_loss_scale(self) -> float:
        """Return the factor on `method.trust`, which is tuned for a classifier's loss."""
        if self.task.has_logits:
            return self.spectrum.evidence**0.5
        return abs(self.records[0].loss) / TYPICAL_CLASSIFIER_LOSS or 1.0

    def shrink_weights(self, weights: Weights) -> Weights:
        """Return `θ⁰ + kept · K (K + t)⁻¹ (θ − θ⁰)`."""
        displacement = {name: weights[name].float() - start for name, start in self.initial.items()}
        # The estimate of K is more accurate with more labels per row.
        fraction = self.settings.kept ** (1 / self.spectrum.evidence)
        shrunk = self.spectrum.apply_function(
            lambda k: fraction * k / (k + self.threshold), displacement
        )
        return _add_change(weights, self.initial, shrunk)

    def compute_newton_step(self, descent: Weights, trust_radius: float) -> Weights:
        """Return `(K + damping)⁻¹ descent`, scaled down to the trust region."""
        step = self.spectrum.apply_function(lambda values: 1 / (values + self.damping), descent)
        squared_length = sum(float((step[name] * descent[name]).sum()) for name in step)
        scale = (trust_radius / squared_length) ** 0.5 if squared_length > trust_radius else 1.0
        return {name: scale * values for name, values in step.items()}


def _add_change(weights: Weights, start: Weights, change: Weights) -> Weights:
    return weights | {k: (start[k] + change[k]).to(weights[k].dtype) for k in change}
