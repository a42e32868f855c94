"""`auto` with its defaults against retraining, on every scenario, and the check results of both."""

import pandas as pd

from benchmarks.federations import ensure_federation
from benchmarks.methods import MEMORIZATION_METRICS, format_method_table
from benchmarks.scenarios import SCENARIOS, SEEDS, format_markdown
from fedunlearn.core.results import ORIGINAL, RETRAINED, SECOND_RETRAINED

HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")
FILE_SCENARIOS = ("airlines", "columns", "scanner", "person")
MAIN_MODELS, UNLEARNED_MODELS = (ORIGINAL, "auto", RETRAINED), ("auto", RETRAINED)


def compare_over_seeds(
    runner, scenario, *overrides, method="auto", cache_key="auto", run_name=None, seeds=SEEDS
):
    """Return the results of `method` and the reference models, with a row per model and seed."""
    if scenario in FILE_SCENARIOS:
        ensure_federation(runner.data_root, scenario)
    overrides = [f"methods=[{method}]", *overrides]
    return pd.concat(
        runner.run_comparison(cache_key, scenario, seed, *overrides, run_name=run_name)
        for seed in seeds
    )


def compare_scenarios(runner):
    """Yield each scenario's title and results."""
    for name in HOSPITALS:
        request = f"request.clients=[{name}]"
        yield f"hospitals, {name}", compare_over_seeds(runner, "hospitals", request, cache_key=name)
    for name in FILE_SCENARIOS:
        yield name, compare_over_seeds(runner, name)
    overrides = "methods=[auto,shrink_relearn,reset,salsa]", "train.history=2"
    for name in SCENARIOS:
        results = (runner.run_comparison("ours", name, seed, *overrides) for seed in SEEDS)
        yield name, pd.concat(results)


def format_means(results, metric, model_names, format_spec=".1f"):
    """Return each model's mean, as in `88.1 / 88.4`, or "" if `results` lack `metric`."""
    if metric not in results or results[metric].isna().all():
        return ""
    means = (results[metric][results.name == name].mean() for name in model_names)
    return " / ".join(format(mean, format_spec) for mean in means)


def format_quality(results):
    """Return the cells on accuracy and memorization, by column."""
    model_names = (*UNLEARNED_MODELS, SECOND_RETRAINED)
    return {
        "Test": format_means(results, "retain_test_accuracy", UNLEARNED_MODELS),
        "Leaver, unseen": format_means(results, "leaver_accuracy", model_names),
        "Worst recall lost": format_means(results, "recall_loss", ("auto", SECOND_RETRAINED)),
        "Marks": format_means(results, "marks_z", MAIN_MODELS),
        "Hard AUC": format_means(results, "hard_auc", MAIN_MODELS, ".3f"),
    }


def format_costs(results, columns=("Time", "Bytes", "MB", "Round trips", "Removal", "Quality")):
    """Return the cells of `columns`, which compare the cost of `auto` with that of retraining."""
    auto, retrained = (results[results.name == name] for name in UNLEARNED_MODELS)
    cells = {
        "Time": f"{auto.speed_up.mean():.1f}×",
        "Bytes": f"{retrained.bytes.sum() / auto.bytes.sum():.1f}×",
        "MB": f"{auto.bytes.mean() / 1e6:.0f} / {retrained.bytes.mean() / 1e6:.0f}",
        "Round trips": ", ".join(f"{count:.0f}" for count in auto.round_trips),
        "Removal": ", ".join(auto.removal),
        "Quality": ", ".join(auto.quality),
    }
    return {column: cells[column] for column in columns}


def count_check_statuses(results):
    """Return how often each model gets each status from the checks, which use no retraining."""
    counts = pd.crosstab(results.name.replace(SECOND_RETRAINED, RETRAINED), results.checks)
    return counts.loc[list(MAIN_MODELS)].rename_axis("Model").reset_index()


def format_scenario_table(runner, scenario, results):
    """Return the table of methods for a standard scenario. `client` also shows `finetune`."""
    if scenario == "client":
        overrides = "methods=[finetune]", "audit.relapse_rounds=0", "train.history=2"
        finetune_results = pd.concat(
            runner.run_comparison("finetune", scenario, seed, *overrides) for seed in SEEDS
        )
        results = pd.concat([results, finetune_results[finetune_results.name == "finetune"]])
    memorization = MEMORIZATION_METRICS[scenario]
    metrics = ["retain_test_accuracy", memorization, f"later_{memorization}", "marks_z"]
    if scenario == "class":
        metrics += ["trace_auc", "trace_relearnt"]
    metrics += ["speed_up", "matched_speed_up"]
    return format_method_table(results, metrics, ("removal", "quality", "audit"))


def main(runner):
    """Yield the summary tables, and then one table for each standard scenario."""
    results_by_scenario = dict(compare_scenarios(runner))
    for marker, format_cells in {"quality": format_quality, "costs": format_costs}.items():
        rows = [
            {"Scenario": scenario} | format_cells(results)
            for scenario, results in results_by_scenario.items()
        ]
        yield marker, format_markdown(pd.DataFrame(rows))
    all_results = pd.concat(results_by_scenario.values(), ignore_index=True)
    yield "verdicts", format_markdown(count_check_statuses(all_results))
    for scenario in SCENARIOS:
        yield scenario, format_scenario_table(runner, scenario, results_by_scenario[scenario])
