"""The time of each task through `Run`, on a tenth of its scenario's samples and on all of them."""

from functools import partial

import numpy as np
import pandas as pd

import fedunlearn
from benchmarks.measurement import measure_call_seconds
from benchmarks.scenarios import SEEDS, format_markdown
from benchmarks.task_data import CLIENT_COUNT, SCENARIOS, Scenario

ROUND_COUNT = 4  # so few that `auto` repeats them. A convex model takes as many as it needs.
PRIVACY_SETTINGS = {"min_samples": 8}  # a tenth of the smallest clients is below the default


def build_survival(data_root, seed, row_count=2000):
    """Build tables of `row_count` censored survival times, for the default Cox model."""
    generator, tables = np.random.default_rng(seed), []
    for _ in range(CLIENT_COUNT + 1):
        table = pd.DataFrame(generator.normal(size=(row_count, 8))).add_prefix("x")
        days = generator.exponential(900 / np.exp(0.7 * table.x0 + 0.3 * table.x1.abs()))
        follow_up = generator.uniform(200, 1500, row_count)
        tables.append(table.assign(days=np.ceil(days.clip(max=follow_up)), died=days < follow_up))
    clients = {str(index): table for index, table in enumerate(tables[1:])}
    return Scenario(clients, tables[0], {"task": "survival", "data": {"label": ["days", "died"]}})


def subsample_data(data, stride):
    """Return every `stride`-th sample of a sequence, or of a dict or tuple of sequences."""
    if isinstance(data, dict):
        return {key: values[::stride] for key, values in data.items()}
    return tuple(part[::stride] for part in data) if isinstance(data, tuple) else data[::stride]


def measure_commands(scenario, stride, round_count=ROUND_COUNT):
    """Return the seconds of `train`, `forget` and `audit`, and the traffic of `forget`."""
    clients = {name: subsample_data(data, stride) for name, data in scenario.clients.items()}
    settings = {"model": scenario.model, "test": subsample_data(scenario.test, stride)}
    settings |= scenario.settings
    run = fedunlearn.Run(clients=clients, engine="inline", privacy=PRIVACY_SETTINGS, **settings)
    commands = {
        "`train`, s": partial(run.train, rounds=round_count),
        # After so few rounds, a check of the model's quality may fail.
        "`forget`, s": partial(run.forget, clients=[scenario.withdrawing_client], accept=True),
        "`audit`, s": run.audit,
    }
    cells = {title: f"{measure_call_seconds(command):.1f}" for title, command in commands.items()}
    (cost,) = run.ledger.cost
    return cells | {
        "`forget`, MB": f"{cost['bytes'] / 1e6:.1f}",
        "Round trips": cost["round_trips"],
    }


def main(runner):
    """Yield the table. Each cell has the figure on a tenth of the samples, and then on all."""
    rows = []
    for name, build_scenario in (SCENARIOS | {"survival": build_survival}).items():
        scenario = build_scenario(runner.data_root, SEEDS[0])
        measure_commands(scenario, 10, round_count=1)  # pays for the imports
        small, large = (measure_commands(scenario, stride) for stride in (10, 1))
        rows.append({"Scenario": name} | {key: f"{small[key]} / {large[key]}" for key in small})
    yield "task_times", format_markdown(pd.DataFrame(rows))
