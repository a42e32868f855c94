"""The default method beside two baselines: the test score, rounds, bytes and time of each.

The baselines are plain retraining, and the run's own optimizer in as many rounds as the default.
"""

import json
import math
import shutil
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory

import pandas as pd

import fedunlearn
from benchmarks.catalog import SCENARIOS
from benchmarks.scenarios import SEEDS, format_markdown
from fedunlearn.core.config.method_registry import register_method
from fedunlearn.unlearning.methods.retrain import Retrain

EXTRA_ROUND_COUNT = 5
SHORT_LR_FACTORS = (1, 2, 4)  # the best by test score is reported
ERROR_METRICS = ("RMSE", "loss", "perplexity")
# Their trainings take minutes, so they are measured on the first seed only.
SINGLE_SEED_SCENARIOS = {"tuned", "skewed", "pretrained", "long", "shapes", "shakespeare"}
SINGLE_SEED_SCENARIOS |= {"client", "class", "samples", "backdoor"}


@register_method
class ShortRetrain(Retrain):
    """The run's own optimizer for few rounds, with a cosine schedule and server momentum."""

    name: str = "short_retrain"
    repeats_training = False
    rounds: int = 8
    lr_factor: float = 1.0

    def unlearn(self, job):
        lr = self.lr_factor * job.federation.train.lr
        federation = job.federation.with_train(
            rounds=self.rounds, lr=lr, schedule="cosine", strategy="fedavgm"
        )
        return super().unlearn(replace(job, federation=federation))


def get_test_score(details):
    """Return the name of the task's score, and its value on the retained classes' test rows."""
    metrics, name = details.models[-1].metrics, details.score
    if "retain_test_balanced_accuracy" in metrics:
        name = "balanced accuracy"
    return name, metrics[f"retain_test_{name.lower().replace(' ', '_')}"]


def measure_method(runner, name, seed, method, *, trains_further=False):
    """Return the test score and costs of one request, on a copy of the cached trained run."""
    arguments, request = SCENARIOS[name](runner.data_root, seed)
    arguments |= {"seed": seed, "engine": {"name": "inline", "threads": 1}}
    trained_directory = runner.get_run_directory(f"trained-{name}", seed)
    trained_run = fedunlearn.Run(**arguments, dir=trained_directory)
    trained_run.train()
    with TemporaryDirectory() as directory:
        run = fedunlearn.Run(**arguments, dir=shutil.copytree(trained_directory, f"{directory}/r"))
        start_time = time.process_time()
        details = run.forget(**request, method=method, accept=True).details
        seconds, cost = time.process_time() - start_time, details.models[-1].cost
        metric, score = get_test_score(details)
        measurement = {"metric": metric, "score": score, "seconds": seconds}
        measurement |= {"rounds": cost.rounds, "bytes": cost.bytes}
        measurement["removal"] = str(run.ledger.removal.iloc[-1])
        if trains_further:
            round_count = arguments.get("train", {}).get("rounds", 50) + EXTRA_ROUND_COUNT
            measurement["later_score"] = get_test_score(run.train(rounds=round_count).details)[1]
    return measurement


def measure_cached(runner, name, seed, key, method, **options):
    """Return the result of `measure_method`, which is cached under `key`."""
    path = runner.cache_directory / "results" / f"exact-{name}-{seed}-{key}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(measure_method(runner, name, seed, method, **options)))
    return json.loads(path.read_text())


def measure_seed(runner, name, seed):
    """Return the scores and costs of the default and of both baselines."""
    measure = partial(measure_cached, runner, name, seed)
    auto, plain = (measure(method, method, trains_further=True) for method in ("auto", "retrain"))
    short_scores = []
    for lr_factor in SHORT_LR_FACTORS:
        method = {"name": ShortRetrain.name, "rounds": auto["rounds"], "lr_factor": lr_factor}
        with suppress(fedunlearn.FedUnlearnError):  # a high rate may diverge
            short_scores.append(measure(f"short-{auto['rounds']}-{lr_factor}", method)["score"])
    select_best = min if auto["metric"] in ERROR_METRICS else max
    return {
        "metric": auto["metric"],
        "removal": auto["removal"],
        "short_score": select_best(filter(math.isfinite, short_scores), default=math.nan),
        "byte_ratio": plain["bytes"] / auto["bytes"],
        "time_ratio": plain["seconds"] / auto["seconds"],
        **{f"auto_{key}": auto[key] for key in ("score", "later_score", "rounds")},
        **{f"plain_{key}": plain[key] for key in ("score", "later_score", "rounds")},
    }


def format_scores(*scores):
    """Return `scores` with three significant digits, or as whole numbers if they are large."""
    return " / ".join(
        f"{score:,.0f}" if score >= 1000 else f"{score:#.3g}".removesuffix(".")
        for score in scores
        if not math.isnan(score)
    )


def build_quality_row(runner, name):
    """Return the scenario's table row, of means over its seeds."""
    seeds = SEEDS[:1] if name in SINGLE_SEED_SCENARIOS else SEEDS
    measurements = pd.DataFrame(measure_seed(runner, name, seed) for seed in seeds)
    means = measurements.mean(numeric_only=True)
    return {
        "Scenario": name,
        "Seeds": len(seeds),
        "Removal": ", ".join(measurements.removal.unique()),
        "Test metric": measurements.metric[0],
        "`auto` / plain / short": format_scores(
            means.auto_score, means.plain_score, means.short_score
        ),
        "Five rounds later": format_scores(means.auto_later_score, means.plain_later_score),
        "Rounds": f"{means.auto_rounds:.3g} / {means.plain_rounds:.3g}",
        "Fewer bytes": f"{means.byte_ratio:.1f}×",
        "Less time": f"{means.time_ratio:.1f}×",
    }


def measure_class_relearning(runner):
    """Return each model's test accuracy, and its accuracy on a forgotten class after relearning."""
    tables = []
    for seed in SEEDS:
        arguments, request = SCENARIOS["class"](
            runner.data_root, seed, model="mlp", image_count=6000
        )
        run = fedunlearn.Run(**arguments, seed=seed, engine="inline")
        result = run.compare(["auto", "shrink_relearn"], **request, audit={"relapse_rounds": 0})
        tables.append(result.table[["retain_test_accuracy", "trace_relearnt"]])
    means = pd.concat(tables).astype(float).groupby(level=0, sort=False).mean().round(1)
    means.columns = ["Test accuracy", "Class accuracy after relearning"]
    return means.rename_axis("Model").reset_index()


def main(runner):
    """Yield the tables."""
    rows = [build_quality_row(runner, name) for name in SCENARIOS]
    yield "exact_quality", format_markdown(pd.DataFrame(rows))
    yield "exact_class", format_markdown(measure_class_relearning(runner))
