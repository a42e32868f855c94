"""Models trained without the forget data, for experiments to compare with. They are cached."""

import json
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from hashlib import blake2b
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.torch import load_file, save

from fedunlearn.commands.context import Context
from fedunlearn.commands.experiments.audit_sets import partition_client_rows
from fedunlearn.core import atomic
from fedunlearn.core.config.fields import get_type_adapter
from fedunlearn.core.config.schema import SUPPLIED_MODEL
from fedunlearn.core.results import ModelResult, build_loss_curves
from fedunlearn.core.seeds import derive_seed
from fedunlearn.federation.client import fingerprints
from fedunlearn.numerics.models.building import build_model
from fedunlearn.numerics.models.encoding import STATISTICS
from fedunlearn.numerics.models.weights import Weights, copy_weights, drop_unchanged_weights
from fedunlearn.privacy.differential_privacy.server import assign_separate_budget
from fedunlearn.runtime.engines.simulation import start_engine
from fedunlearn.storage.run_directory import MODELS
from fedunlearn.unlearning.methods.context import UnlearningContext
from fedunlearn.unlearning.methods.retrained_model import create_retraining_strategy

CACHE_IGNORED_SETTINGS = ("snapshot", "deployment", "wait")


@dataclass(frozen=True)
class Reference:
    """A retrained model, with its cost and its training curves."""

    weights: Weights
    result: ModelResult


def reseed_context(job: UnlearningContext, *labels: object) -> UnlearningContext:
    """Return `job` with initial weights and batches from a seed derived with `labels`."""
    seed = derive_seed(job.training_seed, *labels)
    # A given model may be pretrained, and frozen weights are shared: only the batches can change.
    if job.federation.spec.name == SUPPLIED_MODEL or job.federation.setup.frozen_weights:
        return replace(job, training_seed=seed)
    initial = copy_weights(build_model(replace(job.federation.spec, seed=seed)))
    table_statistics = {name: job.initial[name] for name in STATISTICS if name in initial}
    return replace(job, initial=initial | table_statistics, training_seed=seed)


def use_separate_budget(job: UnlearningContext) -> UnlearningContext:
    """Return `job` with a privacy budget that is not the run's."""
    return replace(job, federation=assign_separate_budget(job.federation))


def relearn_retained_rows(job: UnlearningContext, weights: Weights, round_count: int) -> Weights:
    """Run the relearning attack: train `weights` on the retained rows alone."""
    seed = derive_seed(job.seed, "later")
    return use_separate_budget(job).relearn(weights, round_count, seed=seed)


def train_reference(
    context: Context,
    job: UnlearningContext,
    name: str,
    compute_score: Callable[[Weights], float] | None = None,
) -> Reference:
    """Retrain without the forget data, or load the cached result.

    With `compute_score`, the result has a curve of the score over time. Scoring is not timed.
    """
    path = _build_cache_path(context, job, is_timed=compute_score is not None)
    if path.exists():
        with safe_open(path, "pt") as file:
            result = ModelResult(**json.loads(file.metadata()["result"]))
            return Reference(job.initial | load_file(path), result)
    job = replace(job, federation=assign_separate_budget(job.federation.reset_cost()))
    strategy, cost, curve = create_retraining_strategy(job), job.federation.transport.cost, []
    start_engine(job.federation)
    with context.progress.stage(f"Reference: {name}", strategy.count_rounds()) as advance:
        start_time = time.perf_counter()
        for weights in strategy.iterate_rounds(job.initial):
            cost.seconds += time.perf_counter() - start_time
            if compute_score is not None:
                curve.append((cost.seconds, compute_score(weights)))
            advance()
            start_time = time.perf_counter()
    curves = build_loss_curves(strategy.records) | ({"accuracy_by_second": curve} if curve else {})
    result = ModelResult(name=name, cost=cost, curves=curves)
    atomic.write_file(
        path,
        save(
            drop_unchanged_weights(weights, job.federation.setup.frozen_weights),
            {"result": get_type_adapter(ModelResult).dump_json(result).decode()},
        ),
    )
    return Reference(weights, result)


def _build_cache_path(context: Context, job: UnlearningContext, is_timed: bool) -> Path:
    """Return a path that hashes the model's inputs, and the engine if `is_timed`."""
    federation, config = job.federation, context.config
    settings = [
        asdict(part) for part in (job.federation.train, federation.forgotten, federation.request)
    ]
    settings += [{"seed": job.training_seed, "learners": federation.clients.training_clients}]
    if is_timed:
        settings.append(asdict(config.engine))
    settings = [
        {k: v for k, v in part.items() if k not in CACHE_IGNORED_SETTINGS} for part in settings
    ]
    key = blake2b(json.dumps(settings, sort_keys=True).encode(), digest_size=10)
    for client in partition_client_rows(context, federation):
        for part in (
            fingerprints.hash_features(client.dataset, federation.spec),
            client.dataset.y,
            client.retained_mask,
        ):
            key.update(np.ascontiguousarray(part).data)
    if is_timed and context.data.test is not None:  # its accuracy is part of the result
        key.update(
            fingerprints.hash_features(
                context.data.test.align_to_spec(federation.spec), federation.spec
            ).data
        )
    return context.run.directory.derived / MODELS / f"reference-{key.hexdigest()}.safetensors"
