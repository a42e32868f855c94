"""The name and number format of each task's primary metric."""

from typing import NamedTuple


class Score(NamedTuple):
    """How a task's primary metric is displayed."""

    name: str
    format: str = ".1f"
    is_percentage: bool = True
    is_higher_better: bool = True

    @property
    def key(self) -> str:
        """Its part of a metric's key, as in `test_balanced_accuracy`."""
        return self.name.lower().replace(" ", "_").replace("-", "_")

    @property
    def label(self) -> str:
        """Its name with its unit."""
        return f"{self.name} (%)" if self.is_percentage else self.name


SCORES = {
    score.name: score
    for score in (
        Score("accuracy"),
        Score("balanced accuracy"),
        Score("F1"),
        Score("Dice"),
        Score("C-index", ".3f", is_percentage=False),
        Score("RMSE", ".4g", is_percentage=False, is_higher_better=False),
        Score("perplexity", ".2f", is_percentage=False, is_higher_better=False),
        Score("loss", ".4g", is_percentage=False, is_higher_better=False),
    )
}


def capitalize_first(text: str) -> str:
    """Capitalize the first letter of `text` and, unlike `str.capitalize`, keep the others."""
    return text[:1].upper() + text[1:]
