"""The name, format and meaning of each metric, in the order in which tables show them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fedunlearn.core.check_results import Status
from fedunlearn.core.quality import Quality
from fedunlearn.core.removal import Removal
from fedunlearn.core.results import ORIGINAL, RETRAINED, SECOND_RETRAINED, ModelResult
from fedunlearn.reporting.scores import SCORES, capitalize_first


class MetricInfo(NamedTuple):
    """How a metric is displayed and defined."""

    label: str
    format: str
    definition: str
    is_brief: bool = False  # also shown in the terminal, and in the Markdown and LaTeX tables


_DISCRIMINATION_TEMPLATES = {
    "auroc": MetricInfo(
        "AUROC",
        ".3f",
        "How often a row of a class, or with a target above the median, is ranked above another"
        " row, on {rows}. 0.5 is a constant predictor, and 1 is best.",
        True,
    ),
    "log_loss": MetricInfo(
        "log loss",
        ".3f",
        "The mean negative log-probability of the true label, on {rows}. Lower is better.",
        True,
    ),
    "foreground_dice": MetricInfo(
        "foreground Dice (%)",
        ".1f",
        "Dice over the masks that are not empty, on {rows}. A model that finds nothing has 0.",
        True,
    ),
}
# `{score}` stands for each of the tasks' scores. An empty format is the score's own.
_TEMPLATES = {
    "retain_test_{score}": MetricInfo(
        "Test {score}", "", "{score} on test data, without any forgotten class. {better}", True
    ),
    "held_out_{score}": MetricInfo(
        "Holdout {score}",
        "",
        "{score} on the retained rows that the clients held out of training. {better}",
        True,
    ),
    **{
        f"{prefix}_{key}": MetricInfo(
            f"{split} {label}", number_format, definition.format(rows=rows), is_brief
        )
        for prefix, split, rows in (
            ("retain_test", "Test", "test rows, without any forgotten class"),
            ("held_out", "Holdout", "retained holdout rows, as a mean over the clients"),
        )
        for key, (label, number_format, definition, is_brief) in _DISCRIMINATION_TEMPLATES.items()
    },
    "forget_{score}": MetricInfo(
        "Forget {score}", "", "{score} on the forget rows, as the clients scored them.", True
    ),
    "forget_train_{score}": MetricInfo(
        "Forget {score}",
        "",
        "{score} on the forget rows. It should match retraining: worse is a leak too.",
        True,
    ),
    "forget_test_{score}": MetricInfo(
        "Forgotten-class test {score}", "", "{score} on test rows of the forgotten classes."
    ),
    "retain_train_{score}": MetricInfo(
        "Retained training {score}", "", "{score} on the retained training rows."
    ),
    "test_{score}": MetricInfo("All-class test {score}", "", "{score} on all test rows."),
    "average_discrepancy": MetricInfo(
        "Gap to retraining (points)",
        ".1f",
        "The mean gap to retraining's accuracy on forget, retained and test rows. 0 is best.",
        True,
    ),
    "normalised_{score}": MetricInfo(
        "Relative test {name}",
        ".3f",
        "Test {name} divided by the retrained model's. 1 is the same.",
    ),
    "forget_distance": MetricInfo(
        "Distance on forget rows",
        ".3f",
        "How far the predictions on forget rows lie from the retrained model's. For probabilities,"
        " it is the mean total variation: 0 is the same, and 1 has nothing in common.",
    ),
    "test_distance": MetricInfo(
        "Distance on test rows", ".3f", "How far the predictions on test rows lie from retraining."
    ),
    "marks_z": MetricInfo(
        "Watermark (z-score)",
        ".1f",
        "Memorisation of the faint noise (the watermark) that the forget rows were trained with."
        " About -2 to 2 for a model that never saw them.",
        True,
    ),
    "class_gap": MetricInfo(
        "Gap after refitting (points)",
        ".1f",
        "With the last layer refitted on other rows: accuracy on a forgotten class's training"
        " rows, minus that on its unseen rows. Above retraining's, the rows are memorised.",
    ),
    "leaver_{score}": MetricInfo(
        "Withdrawing clients' {score}", "", "{score} on the withdrawing clients' holdout rows."
    ),
    "leaver_distance": MetricInfo(
        "Distance on withdrawing clients",
        ".3f",
        "How far the predictions on the withdrawing clients' holdout rows are from retraining's.",
    ),
    "recall_loss": MetricInfo(
        "Recall decrease (points)",
        ".1f",
        "Recall is the fraction of a class's test rows that the model predicts correctly. This is"
        " the largest decrease of any class, relative to the retrained model.",
    ),
    "loss_auc": MetricInfo(
        "Loss attack (AUC)",
        ".2f",
        "How well a threshold on the loss tells forget rows from unseen rows. 0.5 is chance, and"
        " 1 is perfect. This attack is weak, so 0.5 shows little.",
    ),
    "hard_auc": MetricInfo(
        "Hard-example attack (AUC)",
        ".2f",
        "How well an attacker tells the hardest forget rows from unseen ones. 0.5 is chance.",
        True,
    ),
    "lira_auc": MetricInfo(
        "LiRA attack (AUC)",
        ".2f",
        "How well the likelihood-ratio attack tells forget rows from unseen ones. 0.5 is chance.",
    ),
    "lira_tpr": MetricInfo(
        "LiRA true positive rate (%)",
        ".1f",
        "The fraction of forget rows that LiRA detects, at a false positive rate of 1%.",
    ),
    "ulira_auc": MetricInfo(
        "U-LiRA attack (AUC)",
        ".2f",
        "How well an attacker who has run the same method on shadow models tells forget rows from"
        " unseen ones. 0.5 is chance.",
        True,
    ),
    "ulira_tpr": MetricInfo(
        "U-LiRA true positive rate (%)",
        ".1f",
        "The fraction of forget rows that U-LiRA detects, at a false positive rate of 1%.",
    ),
    "backdoor": MetricInfo(
        "Backdoor success (%)",
        ".1f",
        "The fraction of test images with the backdoor's trigger that get the attacker's label.",
        True,
    ),
    "later_forget_train_{score}": MetricInfo(
        "Later forget {score}",
        "",
        "{score} on the forget rows, after more training without them. It shows a relapse.",
    ),
    "later_hard_auc": MetricInfo(
        "Later hard-example attack (AUC)", ".2f", "The hard-example attack after more training."
    ),
    "later_ulira_auc": MetricInfo(
        "Later U-LiRA attack (AUC)", ".2f", "U-LiRA after more training on the retained rows alone."
    ),
    "later_ulira_tpr": MetricInfo(
        "Later U-LiRA true positive rate (%)",
        ".1f",
        "Its true positive rate, at a false positive rate of 1%.",
    ),
    "later_backdoor": MetricInfo(
        "Later backdoor success (%)", ".1f", "Backdoor success after more training."
    ),
    "trace_auc": MetricInfo(
        "Class trace (AUC)",
        ".2f",
        "How well a forgotten class's output still detects its test rows. 1 is perfect.",
        True,
    ),
    "trace_relearnt": MetricInfo(
        "Class relearned (%)",
        ".1f",
        "Accuracy on a forgotten class after 10 training steps with 10 of its rows in each batch.",
    ),
    "inversion": MetricInfo(
        "Inversion success (%)",
        ".0f",
        "The fraction of query-only searches for a forgotten class that find an image of it.",
        True,
    ),
    "inversion_retained": MetricInfo(
        "Inversion of a retained class (%)", ".0f", "The same search, for a retained class."
    ),
    "seconds": MetricInfo(
        "Time (s)", ".1f", "Wall time, with the checks and without the engine's start.", True
    ),
    "samples": MetricInfo(
        "Rows processed", ",.0f", "Rows that went through a model, for any purpose."
    ),
    "rounds": MetricInfo("Rounds", ".0f", "Rounds of federated training."),
    "round_trips": MetricInfo("Round trips", ".0f", "Times that the server waited for clients."),
    "bytes": MetricInfo("Traffic (bytes)", ",.0f", "Sent to clients and back."),
    "speed_up": MetricInfo("Speed-up", ".1f", "How many times as fast as retraining.", True),
    "matched_speed_up": MetricInfo(
        "Matched speed-up",
        ".1f",
        "The speed-up over a retraining that stops as soon as it does as well on test data.",
    ),
}


def _expand_templates() -> Iterator[tuple[str, MetricInfo]]:
    """Yield the key and the info of each template, filled in for each score."""
    for key, template in _TEMPLATES.items():
        for score in SCORES.values():
            better = "Higher is better." if score.is_higher_better else "Lower is better."
            label = template.label.format(score=score.label, name=score.name)
            definition = template.definition.format(
                score=score.name, name=score.name, better=better
            )
            info = MetricInfo(
                label,
                template.format or score.format,
                capitalize_first(definition),
                template.is_brief,
            )
            yield key.format(score=score.key), info


METRICS = dict(_expand_templates())
# The two questions that every result answers, with the meaning of each answer.
REMOVAL_SUMMARIES = {
    Removal.EXACT: "No weight, buffer or statistic of the model was computed from the data.",
    Removal.TESTED: "A test that could have detected the data did not. That is no proof.",
    Removal.BOUNDED: "Only the ε of differential privacy limits what remains of the data.",
    Removal.UNVERIFIED: "Nothing shows that the data has left the model.",
}
QUALITY_SUMMARIES = {
    Quality.PRESERVED: "On the retained data, the model scores within the limits of the original.",
    Quality.UNCONFIRMED: "No test shows that the model is worse, but none could rule that out.",
    Quality.DEGRADED: "On the retained data, the model scores worse than the limits allow.",
}
OUTCOME_QUESTIONS = {"removal": "Has the data gone?", "quality": "Is the model still good?"}
OUTCOME_SUMMARIES: dict[str, str] = {**REMOVAL_SUMMARIES, **QUALITY_SUMMARIES}  # type: ignore[dict-item]
CHECK_GROUPS = {
    "checks": "What the clients can test without a retrained model. A failure stops a request.",
    "audit": "Whether the predictions match those of a model retrained without the data.",
    "traces": "Whether a forgotten class can still be read out of the model, or quickly relearned.",
}
STATUSES = {
    Status.PASS: "The test found nothing wrong. That is evidence, and no proof.",
    Status.INCONCLUSIVE: "The test could not decide, often for lack of rows. It is not a pass.",
    Status.FAIL: "The test clearly found a fault.",
}
REFERENCES = {
    ORIGINAL: "The model as trained, before this request.",
    RETRAINED: "Retrained from scratch without the data: what unlearning tries to match.",
    SECOND_RETRAINED: "Retrained once more, to show how far two equally good models differ.",
}
TERMS = {
    "Forget rows": "The training rows that the request removes. The others are retained.",
    "Holdout rows": "Rows that a client holds out of training, so that the tests can use them.",
    "Points": "Percentage points: from 90% to 88% is 2 points. A negative decrease is a gain.",
    "Confidence interval": "Where the true value probably lies, given the number of rows.",
}
QUESTIONS = {
    "utility": "Does the model still work on the retained data?",
    "discrimination": "Does it still separate the outcomes, even rare ones?",
    "log_loss": "Are its probabilities still usable?",
    "worst_client": "Does it still work for every client?",
    "worst_class": "Does it still work for every class?",
    "recall": "Does it still work for every class?",
    "leaver": "Does it still work on new data like the withdrawing clients'?",
    "marks": "Has the forget rows' watermark gone?",
    "membership": "Does it treat forget rows like rows that it never saw?",
    "class": "Has it stopped predicting the class?",
    "probe": "Has it stopped giving the probe rows their labels?",
    "forget_accuracy": "Does it treat the forget rows as a retrained model does?",
    "hard_auc": "Are the forget rows hidden from a membership attack?",
    "backdoor": "Has the backdoor gone?",
    "later_forget_accuracy": "Do the rows stay forgotten after more training?",
    "later_hard_auc": "Do they stay hidden from the attack after more training?",
    "later_backdoor": "Does the backdoor stay away after more training?",
    "trace_auc": "Has the class gone from the model's outputs?",
    "trace_relearnt": "Is the class as hard to relearn as for a retrained model?",
}


def get_metric_info(name: str, models: Iterable[ModelResult] = ()) -> MetricInfo:
    """Return how to display the metric `name`. A custom metric's definition is in `models`."""
    definitions = (model.own_metrics[name] for model in models if name in model.own_metrics)
    return METRICS.get(name) or MetricInfo(name, ".4g", next(definitions, ""), is_brief=True)
