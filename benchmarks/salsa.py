"""SALSA: the paper's experiments, as large as two cores allow, and its defaults on other data."""

import pandas as pd

from benchmarks.other_data import CIFAR_OVERRIDES, MNIST_OVERRIDES
from benchmarks.scenarios import SEEDS, format_markdown
from fedunlearn.core.results import ORIGINAL, RETRAINED, SECOND_RETRAINED

# Average discrepancies in the paper's Tables 1 and 2.
PUBLISHED_2D = {
    "moons_class": 0.85,
    "moons_samples": 0.0,
    "blobs_subclass": 1.23,
    "blobs_samples": 2.8,
}
PUBLISHED_CIFAR = {"cifar10_class": 1.4, "cifar10_samples": 2.9}
RESNET_OVERRIDES = ["data.limit=2500", "train.rounds=6", "train.lr=0.02", "+model.small_stem=false"]
RESNET_OVERRIDES += ["train.batch_size=64", "train.shift=0", "train.flip=false"]
CNN_OVERRIDES = ["model=cnn_bn", "data.limit=10000", "train.rounds=20", "train.lr=0.05"]
ACCURACY_LABELS = {
    "forget_train_accuracy": "FA_tr",
    "retain_train_accuracy": "RA_tr",
    "forget_test_accuracy": "FA_te",
    "retain_test_accuracy": "RA_te",
}


def run_experiment(runner, name, run_name, seeds, *overrides):
    """Return the mean metrics by model. Experiments with one `run_name` share a trained model."""
    rows = pd.concat(
        runner.run_comparison(name, f"salsa_{name}", seed, *overrides, run_name=f"salsa-{run_name}")
        for seed in seeds
    )
    return rows.groupby("name", sort=False).mean(numeric_only=True).drop(SECOND_RETRAINED)


def compare_with_paper(means, name, published):
    """Yield a table row for each model, with the `published` discrepancy for the paper's preset."""
    for model, metrics in means.drop(ORIGINAL).iterrows():
        row = {"Experiment": name, "Model": model}
        for metric, label in ACCURACY_LABELS.items():
            row[label] = f"{metrics[metric]:.1f}" if metric in metrics else ""
        row |= {"Discrepancy": "", "In the paper": ""}
        if model.startswith("salsa"):
            row |= {
                "Model": "salsa, our preset",
                "Discrepancy": f"{metrics.average_discrepancy:.2f}",
            }
            if name in model:
                row |= {"Model": "salsa, Table 4", "In the paper": published}
        yield row


def measure_2d_experiments(runner):
    """Yield the table rows of the experiments on moons and blobs."""
    for name, published in PUBLISHED_2D.items():
        means = run_experiment(runner, name, name.partition("_")[0], SEEDS)
        yield from compare_with_paper(means, name, published)


def measure_cifar_experiments(runner, seeds=SEEDS[:1], overrides=RESNET_OVERRIDES):
    """Yield the table rows of the experiments on CIFAR-10."""
    for name, published in PUBLISHED_CIFAR.items():
        means = run_experiment(runner, name, "resnet", seeds, *overrides)
        yield from compare_with_paper(means, name, published)


def measure_defaults(runner):
    """Yield a table row for each dataset, on which the default preset forgets a class."""
    cases = {
        "MNIST, MLP": ("mnist", SEEDS, MNIST_OVERRIDES),
        "6,000 of CIFAR-10, `cnn_bn`": ("cifar", SEEDS[:1], CIFAR_OVERRIDES),
    }
    for title, (dataset, seeds, overrides) in cases.items():
        overrides = ["methods=[salsa]", "audit.relapse_rounds=0", *overrides]
        rows = pd.concat(
            runner.run_comparison("salsa", "class", seed, *overrides, run_name=f"{dataset}-class")
            for seed in seeds
        )
        means = rows.groupby("name").mean(numeric_only=True)
        yield {
            "Data": title,
            "Seeds": len(seeds),
            "On the class: training / test rows": (
                f"{means.forget_train_accuracy['salsa']:.1f} /"
                f" {means.forget_test_accuracy['salsa']:.1f}"
            ),
            "Others: `salsa` / retrained": " / ".join(
                f"{means.retain_test_accuracy[name]:.1f}" for name in ("salsa", RETRAINED)
            ),
            "Speed-up": f"{means.speed_up['salsa']:.0f}",
        }


def format_columns(means, labels):
    """Return a table of the metrics in `labels`, under those labels."""
    return format_markdown(means[list(labels)].round(1).rename(columns=labels).reset_index())


def measure_malicious_inputs(runner):
    """Return the table of the experiment with malicious inputs."""
    means = run_experiment(
        runner, "malicious", "cnn", SEEDS[:1], *CNN_OVERRIDES, "audit.studies=[malicious,gradcam]"
    )
    return format_columns(means, {"forget_test_accuracy": "FA_te", "retain_test_accuracy": "RA_te"})


def measure_sweeps(runner):
    """Yield a table row for each swept setting."""
    means = run_experiment(runner, "sweeps", "cnn", SEEDS[:1], *CNN_OVERRIDES).filter(
        like="=", axis=0
    )
    swept = means.index.to_series().str.extract(r" (\w+)=(.*)").set_axis(["key", "value"], axis=1)
    for key, rows in means.join(swept).groupby("key", sort=False):
        yield {
            "Setting": f"`{key}`",
            "Values": ", ".join(rows.value),
            "FA_te": ", ".join(f"{value:.0f}" for value in rows.forget_test_accuracy),
            "RA_te": ", ".join(f"{value:.0f}" for value in rows.retain_test_accuracy),
        }


def measure_inversion(runner):
    """Return the table of the model inversion attack."""
    rows = runner.run_comparison(
        "inversion", "salsa_inversion", SEEDS[0], "train.history=2", run_name="class"
    )
    columns = {"inversion": "Forgotten class, %", "inversion_retained": "A retained class, %"}
    return format_columns(rows.set_index("name").drop(SECOND_RETRAINED), columns)


def main(runner):
    """Yield the tables."""
    yield "salsa_planes", format_markdown(pd.DataFrame(measure_2d_experiments(runner)))
    yield "salsa_defaults", format_markdown(pd.DataFrame(measure_defaults(runner)))
    yield "salsa_inversion", measure_inversion(runner)
    yield "salsa_malicious", measure_malicious_inputs(runner)
    yield "salsa_sweeps", format_markdown(pd.DataFrame(measure_sweeps(runner)))
    yield "salsa_images", format_markdown(pd.DataFrame(measure_cifar_experiments(runner)))
