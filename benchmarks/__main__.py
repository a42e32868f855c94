"""Run benchmarks, print their tables, and put them into docs/results.md with `--write`.

Each part is a module whose `main(runner)` yields (marker, Markdown table) pairs. A marker is the
name in the HTML comment that precedes the table in docs/results.md.
"""

import argparse
import re
from importlib import import_module
from pathlib import Path

from benchmarks.scenarios import BenchmarkRunner

PARTS = (
    "auto",
    "methods",
    "attacks",
    "exact_removal",
    "sequences",
    "overheads",
    "shrink_relearn_parts",
    "other_data",
    "tables",
    "tasks",
    "algorithms",
    "pretrained",
    "salsa",
    "curvature",
    "masks",
    "simulators",
    "scale",
    "engines",
    "deployment",
    "flower_overhead",
    "longevity",
    "commands",
    "request_queue",
    "subjects",
    "task_times",
    "privacy",
    "private_training",
)
RESULTS_PAGE = Path(__file__).parents[1] / "docs" / "results.md"


def write_table(marker, table):
    """Replace the table that follows `marker` in the results page, if the page shows it."""
    pattern = rf"(?s)(?<=<!-- {marker} -->\n).*?(?=<!-- end -->)"
    # After an empty table, a second match would run on to the next table's end.
    text = re.sub(pattern, lambda _: f"{table}\n", RESULTS_PAGE.read_text(), count=1)
    RESULTS_PAGE.write_text(text)


def main():
    """Run the parts that the command line names, or all of them."""
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--data", type=Path, default="data", help="the datasets' root directory")
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache" / "fedunlearn")
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    runner = BenchmarkRunner(arguments.data.absolute(), arguments.cache.absolute())
    for part in arguments.parts:
        for marker, table in import_module(f"benchmarks.{part}").main(runner):
            print(f"\n{marker}\n\n{table}", flush=True)
            if arguments.write:
                write_table(marker, table)


if __name__ == "__main__":
    main()
