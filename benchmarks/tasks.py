"""`auto` with its defaults against retraining, for each task other than plain classification."""

import pandas as pd
import torch

import fedunlearn
from benchmarks.auto import MAIN_MODELS, UNLEARNED_MODELS, format_costs, format_means
from benchmarks.scenarios import SEEDS, cache_results, format_markdown, read_results_table
from benchmarks.task_data import SCENARIOS
from fedunlearn.core.results import ORIGINAL, RETRAINED, SECOND_RETRAINED

TEST_METRICS = {  # with their formats
    "rare": ("balanced_accuracy", ".1f"),
    "california": ("rmse", ",.0f"),
    "several_targets": ("rmse", ".2f"),
    "multilabel": ("f1", ".1f"),
    "custom": ("loss", ".4f"),
    "shapes": ("dice", ".1f"),
    "shakespeare": ("perplexity", ".1f"),
}


def compare_methods(runner, name, seed):
    """Return the cached results of the scenario `name`, with a row for each model."""
    cache_path = runner.cache_directory / "results" / f"{name}-{seed}-task.json"
    if cache_path.exists():
        return read_results_table(cache_path)
    scenario = SCENARIOS[name](runner.data_root, seed)

    # A custom metric is stored under its function's name.
    def secret(model, data):
        """Return the mean loss per token of the secret."""
        tokens = torch.tensor([scenario.secret])
        return model(input_ids=tokens, labels=tokens).loss.item()

    def recall(model, data):
        """Return the recall of the rare class, in percent."""
        predictions = data.predict(model, data.test).argmax(1)[data.test.y == 1]
        return 100 * predictions.double().mean().item()

    methods, metrics = ["auto"], [recall] if name == "rare" else []
    if scenario.secret:
        methods.append("npo")
        metrics.append(secret)
    run = fedunlearn.Run(
        clients=scenario.clients,
        test=scenario.test,
        dir=runner.get_run_directory(name, seed),
        seed=seed,
        engine={"name": "inline", "threads": 1},
        **{"model": scenario.model} | scenario.settings,
    )
    audit = {"relapse_rounds": 0, "metrics": metrics}
    run.compare(methods, clients=[scenario.withdrawing_client], audit=audit)
    cache_results(run.dir, cache_path)
    return read_results_table(cache_path)


def format_task_row(name, results):
    """Return the summary row of the scenario `name`."""
    metric, format_spec = TEST_METRICS[name]
    model_names = (*UNLEARNED_MODELS, SECOND_RETRAINED)
    return {
        "Scenario": name,
        "Test score": format_means(results, f"retain_test_{metric}", model_names, format_spec),
        "Marks": format_means(results, "marks_z", MAIN_MODELS),
        "Loss AUC": format_means(results, "loss_auc", MAIN_MODELS, ".3f"),
        "Hard AUC": format_means(results, "hard_auc", MAIN_MODELS, ".3f"),
    } | format_costs(results, ("Time", "Bytes", "Removal", "Quality"))


def format_language_row(model_name, results):
    """Return one model's row in the table of the language model."""
    return {
        "Model": model_name,
        "Test perplexity": format_means(results, "retain_test_perplexity", [model_name]),
        "Loss on the secret": format_means(results, "secret", [model_name], ".2f"),
        "Marks": format_means(results, "marks_z", [model_name]),
        "Hard AUC": format_means(results, "hard_auc", [model_name], ".3f"),
    }


def main(runner):
    """Yield the summary table, and those of the language model and of the rare class."""
    results = {
        name: pd.concat(compare_methods(runner, name, seed) for seed in SEEDS) for name in SCENARIOS
    }
    rows = [format_task_row(name, results[name]) for name in SCENARIOS]
    yield "tasks", format_markdown(pd.DataFrame(rows))
    model_names = ORIGINAL, "auto", "npo", RETRAINED, SECOND_RETRAINED
    rows = [format_language_row(name, results["shakespeare"]) for name in model_names]
    yield "language", format_markdown(pd.DataFrame(rows))
    row = {"": "Recall of the rare class"}
    for name in (*MAIN_MODELS, SECOND_RETRAINED):
        row[name] = format_means(results["rare"], "recall", [name])
    yield "rare", format_markdown(pd.DataFrame([row]))
