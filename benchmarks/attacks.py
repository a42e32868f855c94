"""U-LiRA with 64 shadow models, before and after relearning on the retained rows alone.

`puf` and `fedquit` are tuned on the audited run, by the grid and the rule of `benchmarks.methods`.
The other methods have their defaults.
"""

import pandas as pd

from benchmarks.methods import SWEEPS, format_settings, select_best_values
from benchmarks.scenarios import SEEDS, format_markdown
from fedunlearn.core.results import SECOND_RETRAINED

SCENARIO, SHADOW_COUNT, RELEARNING_ROUND_COUNT = "memorized", 64, 3
DEFAULT_METHODS, TUNED_METHODS = ("auto", "shrink_relearn", "reset", "salsa"), ("puf", "fedquit")
COLUMNS = {
    "removal": ("Removal", ""),
    "retain_test_accuracy": ("Test accuracy, %", ".1f"),
    "forget_train_accuracy": ("Forget accuracy, %", ".1f"),
    "ulira_auc": ("U-LiRA AUC", ".3f"),
    "ulira_tpr": ("TPR at 1% FPR, %", ".1f"),
    "later_forget_train_accuracy": ("Relearned: forget accuracy, %", ".1f"),
    "later_ulira_auc": ("Relearned: AUC", ".3f"),
    "later_ulira_tpr": ("Relearned: TPR, %", ".1f"),
}


def tune_baselines(runner):
    """Return the best value of the swept setting of each of `TUNED_METHODS`."""
    grids = {name: SWEEPS[name][1] for name in TUNED_METHODS}
    overrides = [f"methods=[{','.join(grids)}]", "audit.relapse_rounds=0", *format_settings(grids)]
    results = runner.run_comparison("tuning", SCENARIO, SEEDS[0], *overrides)
    return select_best_values(results, "client", TUNED_METHODS)


def run_attacks(runner, shadow_count=SHADOW_COUNT):
    """Return a row for the original model, for each method and for the retrained model."""
    results = runner.run_comparison(
        f"shadows-{shadow_count}",
        SCENARIO,
        SEEDS[0],
        f"methods=[{','.join([*DEFAULT_METHODS, *TUNED_METHODS])}]",
        *format_settings(tune_baselines(runner)),
        f"audit.shadows={shadow_count}",
        f"audit.relapse_rounds={RELEARNING_ROUND_COUNT}",
    )
    return results[results.name != SECOND_RETRAINED]


def format_attack_table(results):
    """Return the `COLUMNS` of `results` as a Markdown table."""
    columns = {
        heading: ["" if pd.isna(value) else format(value, spec) for value in results[metric]]
        for metric, (heading, spec) in COLUMNS.items()
    }
    return format_markdown(pd.DataFrame({"Model": results.name.tolist()} | columns))


def main(runner):
    """Yield the table."""
    yield "attacks", format_attack_table(run_attacks(runner))
