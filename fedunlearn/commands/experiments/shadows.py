"""Shadow models: the run's training and unlearning, repeated on known halves of the audited rows.

LiRA compares a model with the trained shadow models. U-LiRA (Hayes et al., 2024) compares an
unlearned model with shadow models that the same method has unlearned.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from tempfile import TemporaryDirectory

import numpy as np

from fedunlearn.commands.context import Context
from fedunlearn.commands.experiments.audit_sets import partition_client_rows
from fedunlearn.commands.experiments.comparison import ShadowOutputs
from fedunlearn.commands.experiments.evaluator import ModelEvaluator
from fedunlearn.commands.experiments.references import (
    relearn_retained_rows,
    reseed_context,
    train_reference,
    use_separate_budget,
)
from fedunlearn.commands.experiments.shadow_clients import build_shadow_clients
from fedunlearn.commands.setup.connection import connect_simulation
from fedunlearn.core.errors import FedUnlearnError
from fedunlearn.core.requests import Request
from fedunlearn.core.results import TRAINING_LOSS
from fedunlearn.core.seeds import derive_seed
from fedunlearn.federation.server.frozen_weights import distribute_frozen_weights
from fedunlearn.runtime.engines.simulation import stop_engine
from fedunlearn.unlearning.methods.context import UnlearningContext
from fedunlearn.unlearning.methods.execution import run_method
from fedunlearn.unlearning.methods.interface import Method


@dataclass(frozen=True)
class Shadows:
    """The shadow models' outputs after training, and by result name after each method."""

    trained: ShadowOutputs
    unlearned: dict[str, ShadowOutputs] = field(default_factory=dict)


def train_shadows(
    context: Context,
    job: UnlearningContext,
    evaluator: ModelEvaluator,
    methods: Mapping[str, Method],
) -> Shadows | None:
    """Train `audit.shadows` shadow models, and apply each of `methods` to each.

    Their simulation replaces the job's own, which is stopped.
    """
    audit_sets, config = evaluator.audit_sets, context.config.audit
    if not (config.shadows and len(audit_sets.member_indices)) or audit_sets.refit:
        return None
    for name in (name for name, method in methods.items() if method.needs_history):
        context.notes.add(f"{name} has no U-LiRA result, since shadow models store no history.")
    methods = {name: method for name, method in methods.items() if not method.needs_history}
    margins, masks = [], []
    unlearned: dict[str, dict[int, list[np.ndarray]]] = {name: {} for name in methods}
    for index, (is_member, shadow) in enumerate(_iterate_shadow_jobs(context, job, evaluator)):
        masks.append(is_member)
        margins.append(evaluator.evaluate_forget_set(shadow.original).margins)
        for name, method in methods.items():
            try:
                with context.progress.stage(f"{name} on shadow {index + 1} of {config.shadows}"):
                    weights = [run_method(use_separate_budget(shadow), method).weights]
                    if config.relapse_rounds:
                        weights.append(
                            relearn_retained_rows(shadow, weights[0], config.relapse_rounds)
                        )
            except FedUnlearnError as error:
                context.notes.add(f"U-LiRA omits a shadow model on which {name} failed: {error}")
            else:
                unlearned[name][index] = [evaluator.evaluate_forget_set(w).margins for w in weights]
    trained = ShadowOutputs(np.stack(margins), np.stack(masks))
    outputs = {name: _stack_complete_pairs(unlearned[name], masks) for name in methods}
    return Shadows(trained, {name: output for name, output in outputs.items() if output})


def _iterate_shadow_jobs(
    context: Context, job: UnlearningContext, evaluator: ModelEvaluator
) -> Iterator[tuple[np.ndarray, UnlearningContext]]:
    """Yield each shadow model's members, and a job that asks to forget them from that model.

    Shadow models `2k` and `2k + 1` train on opposite halves of the candidates.
    """
    partitions = partition_client_rows(context, job.federation)
    clients = build_shadow_clients(job.federation, partitions, evaluator.audit_sets)
    stop_engine(job.federation)
    # These clients are synthetic, and must not modify the state of the real ones.
    state_directory = context.cleanup.enter_context(TemporaryDirectory())
    federation = (
        replace(job.federation, transport=connect_simulation(context, clients.datasets))
        .with_query_context(state_directory=state_directory)
        .with_scope(records=None)
    )
    federation = distribute_frozen_weights(federation.collect_metadata(Request()), job.weights)
    forgotten_classes = Request(classes=job.federation.forgotten.classes)
    shadow_count = context.config.audit.shadows
    for index in range(shadow_count):
        generator = np.random.default_rng(derive_seed(job.training_seed, "halves", index // 2))
        is_member = generator.permutation(len(clients.candidate_clients)) % 2 == index % 2
        shadow_federation = federation.with_scope(
            forgotten=forgotten_classes | clients.select_excluded_rows(is_member)
        ).collect_metadata(Request())
        shadow = reseed_context(
            replace(job, federation=shadow_federation), "shadow", index, str(job.federation.request)
        )
        reference = train_reference(context, shadow, f"shadow {index + 1} of {shadow_count}")
        losses = reference.result.curves.get(TRAINING_LOSS)
        shadow = replace(
            shadow,
            federation=shadow_federation.collect_metadata(clients.build_request(is_member)),
            original=reference.weights,
            weights=reference.weights,
            seed=derive_seed(job.seed, "shadow", index),
            trained_loss=losses[-1][1] if losses else 0.0,
            stored=None,
        )
        yield is_member, shadow


def _stack_complete_pairs(
    margins_by_shadow: Mapping[int, list[np.ndarray]], masks: list[np.ndarray]
) -> ShadowOutputs | None:
    """Return the outputs of the pairs in which both shadow models have margins, if there are any.

    So every candidate stays a member of exactly half of the shadow models.
    """
    indices = [index for index in margins_by_shadow if index ^ 1 in margins_by_shadow]
    if not indices:
        return None
    margins, *later_margins = np.stack([margins_by_shadow[index] for index in indices], axis=1)
    return ShadowOutputs(margins, np.stack([masks[index] for index in indices]), *later_margins)
