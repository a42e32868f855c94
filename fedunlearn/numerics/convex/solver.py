"""The server's side of Newton's method: each total of the clients' sums gives one step."""

import math
from collections import deque

import torch
import torch.nn.functional as F
from torch import Tensor

from fedunlearn.numerics.convex.evidence import QuadraticModel, choose_penalty
from fedunlearn.numerics.convex.null_curvature import NullCurvature, draw_sketch
from fedunlearn.numerics.convex.sums import (
    DIRECTIONS,
    GRADIENT,
    HESSIAN,
    LOSS,
    NULL_OUTPUTS,
    PARAMETERS,
    SKETCH,
    WEIGHT,
    unpack_symmetric,
)
from fedunlearn.numerics.models.weights import Weights
from fedunlearn.numerics.tasks.base import ABSENT_CLASS_LOGIT, Task

MAX_DENSE_SIZE = 2048  # the order of the largest Hessian that is sent whole
# A penalty on the distance from the constant predictor, for each row. It makes the optimum unique
# in directions that nothing else determines, such as a shift of all of a softmax's intercepts.
RIDGE_PER_ROW = 1e-9
# These are relative to `loss_scale`. The error after a step is about the square of the step.
STEP_TOLERANCE = 1e-4
RESIDUAL_TOLERANCE = 2e-8
LOSS_ROUNDING = 1e-10
MAX_START_EXCESS = 0.1  # a starting point whose loss exceeds the null loss by more is dropped
BACKTRACKING_FACTOR = 0.3
INITIAL_PENALTY_FACTOR = 0.1  # times the null Hessian's mean eigenvalue, where the search starts
# After these steps, the penalty falls by a bounded ratio, so it cannot cycle between two solutions.
GLOBAL_SEARCH_STEP_COUNT, LOCAL_SEARCH_RATIO = 12, 3.0
REMEMBERED_STEP_COUNT = 2
PRECONDITIONER_SCALES = (1.0, 0.1)  # times the curvature that the loss implies


class NewtonSolver:
    """Minimizes `Σ loss + penalty / 2 · ‖weights‖²` over a linear layer's parameters.

    Up to `MAX_DENSE_SIZE` parameters, each step uses the whole Hessian. Above that, it minimizes
    over a few directions, for which the clients send Hessian-vector products: the last steps, and
    the preconditioned residual. On a quadratic, that is the conjugate gradient method.

    Args:
        null_outputs: The outputs of the best constant predictor.
        start: The parameters to start from. Zeros stand for the constant predictor.
        fixed_penalty: If None, each step chooses the penalty by the evidence.
    """

    def __init__(
        self, task: Task, null_outputs: Tensor, start: Tensor, fixed_penalty: float | None = None
    ) -> None:
        self.task, self.null_outputs, self.fixed_penalty = task, null_outputs, fixed_penalty
        self.null_parameters = F.pad(null_outputs[:, None], (start.shape[1] - 1, 0))
        self.parameters = self._normalize_start(start) if start.any() else self.null_parameters
        self.penalty = fixed_penalty or 0.0
        self.is_converged = self._is_ambiguous = False
        self._step_count = 0
        self._sketch = draw_sketch(start.shape[1]) if start.shape[1] > MAX_DENSE_SIZE else None
        self._directions = None if start.numel() <= MAX_DENSE_SIZE else start[None][:0]
        self._steps: deque[Tensor] = deque(maxlen=REMEMBERED_STEP_COUNT)
        self._curvature: NullCurvature | None = None
        self._accepted: tuple[Tensor, float] | None = None  # the last parameters, and their loss

    @property
    def is_independent_of_start(self) -> bool:
        """Return whether the solver has reached the same parameters as from any other start."""
        return self.is_converged and not self._is_ambiguous

    def build_query(self) -> Weights:
        """Return the tensors that ask the clients for the sums of the next step."""
        query = {PARAMETERS: self.parameters, DIRECTIONS: self._directions}
        if self._curvature is None:
            query |= {NULL_OUTPUTS: self.null_outputs, SKETCH: self._sketch}
        return {name: tensor for name, tensor in query.items() if tensor is not None}

    def take_step(self, sums: Weights) -> None:
        """Update the parameters and the penalty, given the total of the replies to the query."""
        if self._curvature is None:
            self._curvature = NullCurvature.from_sums(sums, self._sketch)
            if self.fixed_penalty is None:
                self.penalty = INITIAL_PENALTY_FACTOR * self._curvature.mean_eigenvalue or 1.0
        curvature, loss = self._curvature, float(sums[LOSS])
        if self._shorten_failed_step(curvature, loss):
            return
        self._accepted = self.parameters, loss
        ridge = RIDGE_PER_ROW * curvature.row_count
        gradient = sums[GRADIENT] + ridge * (self.parameters - self.null_parameters)
        if self._directions is None:
            self._take_dense_step(curvature, loss, gradient, sums[HESSIAN], ridge)
        else:
            products = sums[HESSIAN] + ridge * self._directions
            self._take_subspace_step(curvature, loss, gradient, products, ridge)

    def compute_gradient_norm(self, parameters: Tensor, sums: Weights) -> float:
        """Return the norm of the objective's gradient per row, given `sums` at `parameters`."""
        null_parameters = F.pad(self.null_outputs[:, None], (parameters.shape[1] - 1, 0))
        gradient = (sums[GRADIENT] + self.penalty * _drop_intercepts(parameters)) / sums[WEIGHT]
        return float((gradient + RIDGE_PER_ROW * (parameters - null_parameters)).norm())

    def _normalize_start(self, start: Tensor) -> Tensor:
        """Return `start` with the optimum's values in the directions without curvature."""
        is_present = self.null_outputs > ABSENT_CLASS_LOGIT
        if self.task.is_classifier and len(start) > 1:
            start = start - start[is_present].mean(0)
        start = torch.where(is_present[:, None], start, self.null_parameters)
        return start if self.task.has_intercept else _drop_intercepts(start)

    def _shorten_failed_step(self, curvature: NullCurvature, loss: float) -> bool:
        """Shorten the last step if it has increased the objective, and return whether it has."""
        if self._accepted is None:
            if is_worse := loss > curvature.loss + MAX_START_EXCESS * curvature.loss_scale:
                self.parameters = self.null_parameters
            return is_worse

        def compute_objective(parameters: Tensor, loss: float) -> float:
            ridge = RIDGE_PER_ROW * curvature.row_count
            terms = self.penalty * _drop_intercepts(parameters).square()
            terms += ridge * (parameters - self.null_parameters).square()
            return loss + float(terms.sum()) / 2

        increase = compute_objective(self.parameters, loss) - compute_objective(*self._accepted)
        if is_worse := increase > LOSS_ROUNDING * curvature.loss_scale:
            self.parameters = self._accepted[0].lerp(self.parameters, BACKTRACKING_FACTOR)
        return is_worse

    def _take_dense_step(
        self, curvature: NullCurvature, loss: float, gradient: Tensor, packed: Tensor, ridge: float
    ) -> None:
        weights = _drop_intercepts(self.parameters).flatten()
        hessian = unpack_symmetric(packed, len(weights))
        hessian.diagonal().add_(ridge)
        is_weight = _drop_intercepts(torch.ones_like(self.parameters)).flatten()
        model = QuadraticModel(
            loss, gradient.flatten(), hessian, float(weights @ weights), weights, is_weight.diag()
        )
        step, self.is_converged = self._minimize_model(model, curvature)
        self.parameters = self.parameters + step.view_as(self.parameters)

    def _take_subspace_step(
        self,
        curvature: NullCurvature,
        loss: float,
        gradient: Tensor,
        products: Tensor,
        ridge: float,
    ) -> None:
        assert self._directions is not None
        is_step_small = False
        if len(self._directions):
            basis = self._directions.flatten(1)
            weight_basis = _drop_intercepts(self._directions).flatten(1)
            weights = _drop_intercepts(self.parameters).flatten()
            hessian = basis @ products.flatten(1).T
            model = QuadraticModel(
                loss,
                basis @ gradient.flatten(),
                (hessian + hessian.T) / 2,
                float(weights @ weights),
                basis @ weights,
                weight_basis @ weight_basis.T,
            )
            coordinates, is_step_small = self._minimize_model(model, curvature)
            self._steps.append(torch.tensordot(coordinates, self._directions, 1))
            self.parameters = self.parameters + self._steps[-1]
            gradient = gradient + torch.tensordot(coordinates, products, 1)

        weights = _drop_intercepts(self.parameters)
        residual = gradient + self.penalty * weights
        scale = loss / curvature.loss if self.task.curvature_follows_loss and loss > 0 else 1.0
        candidates = [
            curvature.apply_inverse(residual, factor * scale, self.penalty, ridge)
            for factor in PRECONDITIONER_SCALES
        ]
        squared_residual = float((candidates[0] * residual).sum())
        self.is_converged = not residual.any() or (
            is_step_small and squared_residual <= RESIDUAL_TOLERANCE**2 * curvature.loss_scale
        )
        # The optimum moves along the last candidate when the penalty changes.
        candidates += [
            *self._steps,
            weights,
            curvature.apply_inverse(weights, scale, self.penalty, ridge),
        ]
        self._directions = _compute_orthonormal_basis(torch.stack(candidates))

    def _minimize_model(
        self, model: QuadraticModel, curvature: NullCurvature
    ) -> tuple[Tensor, bool]:
        """Choose the penalty, and return the step under it and whether it is within tolerance."""
        self._step_count += 1
        if self.fixed_penalty is None:
            is_local = self._step_count > GLOBAL_SEARCH_STEP_COUNT
            choice = choose_penalty(
                model,
                curvature,
                self.task,
                len(self.parameters),
                guess=self.penalty,
                min_penalty=self.penalty / LOCAL_SEARCH_RATIO if is_local else 0.0,
            )
            self.penalty, self._is_ambiguous = choice.penalty, choice.is_ambiguous or is_local
        step, squared_decrement = model.compute_step(self.penalty)
        return step, squared_decrement <= STEP_TOLERANCE**2 * curvature.loss_scale


def supports_warm_start(parameters: Tensor, fixed_penalty: float | None) -> bool:
    """Return False if a solve could not rule out other penalties, for lack of the whole Hessian."""
    return fixed_penalty is not None or parameters.numel() <= MAX_DENSE_SIZE


def _drop_intercepts(parameters: Tensor) -> Tensor:
    """Return `parameters` with zeros for the intercepts."""
    return F.pad(parameters[..., :-1], (0, 1))


def _compute_orthonormal_basis(vectors: Tensor) -> Tensor:
    """Return an orthonormal basis of the span of `vectors`, which are along the first axis."""
    rows = F.normalize(vectors.flatten(1), eps=math.ulp(0))
    _, singular_values, basis = torch.linalg.svd(rows, full_matrices=False)
    return basis[singular_values > 1e-8].view(-1, *vectors.shape[1:])
