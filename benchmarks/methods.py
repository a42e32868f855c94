"""The baselines against `auto` and `shrink_relearn`, on the same trained MLPs.

Each baseline is swept on the first seed, and keeps the setting that the audit rates best. That
favors the baselines, since the other two have their defaults.
"""

import pandas as pd

from benchmarks.federations import ensure_federation
from benchmarks.scenarios import SCENARIOS, SEEDS, format_markdown
from fedunlearn.core.results import ORIGINAL, RETRAINED
from fedunlearn.reporting.glossary import METRICS
from fedunlearn.reporting.table import CI, format_cell, summarize_rows

DEFAULT_METHODS = ("auto", "shrink_relearn")
SWEEPS = {
    "random": ("alpha", [0.3, 0.6, 0.8]),
    "finetune": ("rounds", [3, 8]),
    "not": ("rounds", [3, 8]),
    "ssd": ("threshold", [2, 3, 5, 10]),
    "fedquit": ("lr", [1e-4, 1e-3, 3e-3, 1e-2]),
    "puf": ("scale", [1, 2, 5, 8]),
    "pga": ("distance", [2.2, 4.84, 9, 16]),  # squared distances
    "federaser": ("calibration", [0.25, 0.5]),
}
MEMORIZATION_METRICS = {
    "class": "forget_train_accuracy",
    "backdoor": "backdoor",
    "client": "hard_auc",
    "samples": "hard_auc",
    "airlines": "hard_auc",
    "columns": "hard_auc",
}


def compare_baselines(runner, scenario):
    """Return the results of our methods, the references, and each baseline at its best setting."""
    run_name = f"{scenario}-mlp-with-history"

    def run_comparison(seed, values):
        overrides = format_settings(values)
        overrides += [
            f"methods=[{','.join([*DEFAULT_METHODS, *SWEEPS])}]",
            "audit.relapse_rounds=0",
        ]
        overrides += ["model=mlp", "train.history=2"]
        return runner.run_comparison("baselines", scenario, seed, *overrides, run_name=run_name)

    sweep_results = run_comparison(SEEDS[0], {name: grid for name, (_, grid) in SWEEPS.items()})
    best_values = select_best_values(sweep_results, scenario, SWEEPS)
    best_labels = [f"{name} {SWEEPS[name][0]}={value}" for name, value in best_values.items()]
    results = pd.concat([sweep_results, *(run_comparison(seed, best_values) for seed in SEEDS[1:])])
    return results[results.name.isin([ORIGINAL, *DEFAULT_METHODS, RETRAINED, *best_labels])]


def format_settings(values):
    """Return the overrides that set each method's swept setting to its entry in `values`."""
    return [f"+settings.{name}.{SWEEPS[name][0]}={value}" for name, value in values.items()]


def select_best_values(sweep_results, scenario, method_names):
    """Return for each method the swept value whose model is closest to the retrained one."""
    gaps = compute_retraining_gaps(sweep_results.set_index("name"), scenario)
    return {
        name: gaps.filter(regex=f"^{name} ").idxmin().partition("=")[2] for name in method_names
    }


def compute_retraining_gaps(results, scenario):
    """Return each model's excess memorization plus its test accuracy loss, in points."""
    metric, retrained = MEMORIZATION_METRICS[scenario], results.loc[RETRAINED]
    if metric == "hard_auc":
        excess_memorization = 100 * (results[metric] - 0.5)
    else:
        excess_memorization = results[metric] - retrained[metric]
    accuracy_loss = retrained.retain_test_accuracy - results.retain_test_accuracy
    return excess_memorization.clip(lower=0) + accuracy_loss.clip(lower=0)


def format_method_table(results, metrics, check_groups, spread=CI):
    """Return a table of each method's mean `metrics`, and its statuses in `check_groups`."""
    means = summarize_rows(results, ["name"])
    columns = {"Method": means.name}
    for metric in metrics:
        columns[METRICS[metric].label] = means.apply(
            format_cell, axis=1, name=metric, spread=spread
        )
    columns |= {group.title(): means[group] for group in check_groups}
    return format_markdown(pd.DataFrame(columns))


def main(runner, scenarios=tuple(MEMORIZATION_METRICS)):
    """Yield a table for each of `scenarios`."""
    for scenario in scenarios:
        metrics = ["retain_test_accuracy", MEMORIZATION_METRICS[scenario], "marks_z", "speed_up"]
        if scenario not in SCENARIOS:
            ensure_federation(runner.data_root, scenario)
            metrics.insert(1, "recall_loss")  # accuracy hides the loss of a small class
        results = compare_baselines(runner, scenario)
        yield f"baselines_{scenario}", format_method_table(results, metrics, ("removal", "quality"))
