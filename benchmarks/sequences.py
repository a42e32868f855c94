"""A sequence of small requests, against one retraining without all their samples."""

import json
import shutil
from functools import partial

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score

import fedunlearn
from benchmarks.federations import ensure_federation
from benchmarks.scenarios import SEEDS, format_markdown, open_federation
from fedunlearn.numerics.labeled_batch import LabeledBatch

APPROXIMATE_METHOD = "method=shrink_relearn", "accept=true"
REQUEST_COUNT, SAMPLES_PER_REQUEST = 30, 3
DATASET_OVERRIDES = {
    "digits": [],
    "fashion_mnist": ["data=fashion_mnist", "data.limit=20000", "train.rounds=50"],
}


def process_requests(runner, base_directory, suffix, requests, *overrides):
    """Return a cached copy of the run, in which each table of samples is forgotten in turn."""
    directory = base_directory.with_name(f"{base_directory.name}-{suffix}")
    completion_marker, samples_path = directory / "done", directory / "samples.csv"
    if not completion_marker.exists():
        shutil.rmtree(directory, ignore_errors=True)
        shutil.copytree(base_directory, directory, ignore=shutil.ignore_patterns("derived"))
        for samples in requests:
            samples.to_csv(samples_path, index=False)
            runner.run_command("forget", directory, f"request.samples={samples_path}", *overrides)
        completion_marker.touch()
    return directory


@torch.no_grad()
def compute_logits(run_directory, x):
    """Return the outputs of the run's model for `x`."""
    return fedunlearn.load_model(run_directory).eval()(x)


def compute_accuracy(run_directory, batch):
    """Return the accuracy of the run's model on `batch`, in percent."""
    return 100 * float((compute_logits(run_directory, batch.x).argmax(1) == batch.y).float().mean())


def count_failures(run_directory):
    """Return the number of ledger entries that were committed although a check failed."""
    entries = map(json.loads, (run_directory / "ledger.jsonl").read_text().splitlines())
    return sum(entry["accepted"] for entry in entries)


def measure_random_requests(runner, dataset_name, seed):
    """Return a table row for a sequence of requests for random training samples."""
    base_directory = runner.get_run_directory(f"thirty-{dataset_name}", seed)
    overrides = [f"seed={seed}", *DATASET_OVERRIDES[dataset_name]]
    runner.run_command("train", base_directory, *overrides)
    with open_federation([*runner.get_base_overrides(base_directory), *overrides]) as (context, _):
        clients, test = context.data.clients, context.data.test
    samples = pd.concat(
        pd.DataFrame({"client": name, "id": dataset.ids[~dataset.holdout]})
        for name, dataset in clients.items()
    ).sample(REQUEST_COUNT * SAMPLES_PER_REQUEST, random_state=seed)
    starts = range(0, len(samples), SAMPLES_PER_REQUEST)
    requests = [samples[start : start + SAMPLES_PER_REQUEST] for start in starts]
    forget = partial(process_requests, runner, base_directory)
    approximate_directory = forget("shrink_relearn", requests, *APPROXIMATE_METHOD)
    retrained_directory = forget("retrain", [samples], "method=retrain")
    test_batch = test.select_batch(np.arange(len(test)))
    return {
        "Data": dataset_name,
        "Test, after 30 requests": compute_accuracy(approximate_directory, test_batch),
        "Test, retrained": compute_accuracy(retrained_directory, test_batch),
        "Requests that failed a check": count_failures(approximate_directory),
    }


def measure_person_requests(runner, seed):
    """Yield a row per model. The AUC separates the mislabeled samples from unseen ones."""
    data_directory = ensure_federation(runner.data_root, "person")
    base_directory = runner.get_run_directory("person", seed)
    runner.run_command("train", base_directory, "experiment=person", f"seed={seed}")
    people, mislabeled = pd.read_csv(f"{data_directory}.csv"), np.load(f"{data_directory}.npz")
    test = np.load(data_directory / "test.npz")
    test_batch = LabeledBatch(torch.from_numpy(test["x"]), torch.from_numpy(test["y"]))
    forget = partial(process_requests, runner, base_directory)
    run_directories = {
        "original": base_directory,
        "`shrink_relearn`, one by one": forget(
            "each", [person for _, person in people.groupby("id")], *APPROXIMATE_METHOD
        ),
        "`shrink_relearn`, together": forget("together", [people], *APPROXIMATE_METHOD),
        "`auto`": forget("auto", [people]),
        "retrained": forget("retrain", [people], "method=retrain"),
    }
    x, y = torch.from_numpy(mislabeled["x"]), torch.from_numpy(mislabeled["y"])
    for title, run_directory in run_directories.items():
        losses = F.cross_entropy(compute_logits(run_directory, x), y, reduction="none")
        yield {
            "Model": title,
            "Test": compute_accuracy(run_directory, test_batch),
            "AUC of the mislabelled rows": roc_auc_score(mislabeled["member"], -losses),
        }


def main(runner):
    """Yield the tables."""
    rows = pd.DataFrame(
        measure_random_requests(runner, name, seed) for name in DATASET_OVERRIDES for seed in SEEDS
    )
    yield "thirty", format_markdown(rows.groupby("Data").mean().round(1).reset_index())
    rows = pd.DataFrame(row for seed in SEEDS for row in measure_person_requests(runner, seed))
    yield "person", format_markdown(rows.groupby("Model", sort=False).mean().round(2).reset_index())
