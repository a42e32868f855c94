"""The optimum of a convex model on the retained rows, with its gradient norm as a certificate."""

from dataclasses import replace

import torch

from fedunlearn.core.results import Guarantee, RoundRecord
from fedunlearn.federation.server.aggregation import sum_replies
from fedunlearn.federation.server.newton_training import NewtonTraining
from fedunlearn.federation.server.transport import ReplySpec
from fedunlearn.messages import Certificate, Certify, NewtonSums
from fedunlearn.numerics.convex.head import LinearHead
from fedunlearn.numerics.convex.solver import supports_warm_start
from fedunlearn.numerics.convex.sums import (
    LOSS,
    WEIGHT,
    build_gradient_query,
    build_reference_sums,
)
from fedunlearn.unlearning.checks import evaluation, retraining
from fedunlearn.unlearning.methods.context import UnlearningContext
from fedunlearn.unlearning.methods.interface import MethodResult
from fedunlearn.unlearning.methods.retrained_model import RetrainedModel, initialize_model


def solve_convex_model(job: UnlearningContext, is_warm: bool) -> MethodResult:
    """Solve from the run's model if `is_warm`, and else from the constant predictor.

    A warm start is discarded unless the solver shows that its result is that of a cold one.
    """
    model = initialize_model(job)
    training = NewtonTraining(model.federation, replace(job.federation.train, quorum=1.0))
    old_parameters = model.select_layout_inputs(job, training.head.read_parameters(job.weights))
    is_warm = is_warm and supports_warm_start(old_parameters, training.fixed_penalty)
    start = old_parameters if is_warm else torch.zeros_like(old_parameters)
    weights = training.run_rounds(training.head.write_parameters(model.weights, start), "Solving")
    if is_warm and not (training.solver and training.solver.is_independent_of_start):
        return solve_convex_model(job, is_warm=False)
    origin = "the previous optimum" if is_warm else "the constant predictor"
    step = f"Solved on the retained rows in {len(training.records)} rounds, from {origin}."
    return _certify_model(job, replace(model, weights=weights), training, step)


def _certify_model(
    job: UnlearningContext, model: RetrainedModel, training: NewtonTraining, step: str
) -> MethodResult:
    """Run the checks, and measure the gradient at the weights to commit, in one round trip."""
    federation, weights, solver = job.federation, model.pad_to_layout(job), training.solver
    assert solver is not None
    parameters = LinearHead.from_model(federation.model).read_parameters(weights)
    query = evaluation.build_evaluation_query(
        federation, [job.original, weights], **retraining.get_evaluation_options(federation)
    )
    expected = ReplySpec(Certificate, build_reference_sums(build_gradient_query(parameters)))
    replies = evaluation.request_evaluation(federation, Certify(**vars(query)), expected)
    before, after = evaluation.group_statistics_by_model(replies, len(query.models))
    checks = retraining.check_statistics(federation, after, job.checks, job.trained_elsewhere)
    sums = sum_replies((NewtonSums(sums=reply.sums) for reply in replies.values()), NewtonSums).sums
    assert sums is not None
    # Only the final loss is stored: the earlier ones of a warm start depend on the old model.
    record = RoundRecord(number=1, loss=float(sums[LOSS] / sums[WEIGHT]))
    return MethodResult(
        weights,
        guarantee=Guarantee.EXACT,
        details={
            "gradient_norm": solver.compute_gradient_norm(parameters, sums),
            "penalty": solver.penalty,
            "steps": [step],
        },
        checked=(before, after, checks),
        retrained_model=replace(model, records=[record]),
    )
