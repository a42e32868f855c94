"""The cost of secure aggregation, in CPU time on the inline engine."""

import json
import os
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from flwr.common.secure_aggregation import ndarrays_arithmetic as arithmetic
from flwr.common.secure_aggregation.crypto.symmetric_encryption import generate_shared_key
from flwr.common.secure_aggregation.quantization import quantize
from flwr.common.secure_aggregation.secaggplus_utils import pseudo_rand_gen
from flwr.supercore.primitives.asymmetric import (
    bytes_to_private_key,
    bytes_to_public_key,
    generate_key_pairs,
    private_key_to_bytes,
    public_key_to_bytes,
)

from benchmarks.measurement import measure_added_megabytes, run_in_new_process
from benchmarks.scenarios import SCENARIOS, format_markdown, open_federation
from fedunlearn.core.config.schema import TrainConfig
from fedunlearn.federation.server.training import Training, build_local_config
from fedunlearn.messages import Masking, Train, Update
from fedunlearn.numerics.models.weights import copy_weights
from fedunlearn.privacy.secure_aggregation import fixed_point
from fedunlearn.privacy.secure_aggregation.pairing import Pairing
from fedunlearn.storage.client_journal import get_public_key

ROUND_COUNTS = {10: 7, 100: 2}  # by the number of clients


class RoundCost(NamedTuple):
    """The cost of one training round."""

    seconds: float
    traffic_megabytes: float
    added_megabytes: float


def measure_cpu_seconds(function):
    """Return the CPU time of one call of `function`."""
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


def measure_rounds(runner, client_count, round_count, secure_values):
    """Return a RoundCost for each value of `privacy.secure`. Their rounds are interleaved."""
    with TemporaryDirectory() as directory, ExitStack() as stack:
        round_functions, costs = [], []
        for secure in secure_values:
            overrides = runner.get_base_overrides(f"{directory}/{secure}")
            overrides += ["experiment=standard", f"partition.clients={client_count}"]
            overrides += [f"privacy.secure={secure}"]
            _, federation = stack.enter_context(open_federation(overrides))
            federation = federation.reset_cost()
            strategy = Training(federation, replace(federation.train, rounds=round_count))
            rounds = strategy.iterate_rounds(copy_weights(federation.model))
            round_functions.append(partial(next, rounds))
            costs.append(federation.transport.cost)
        added_megabytes = list(map(measure_added_megabytes, round_functions))
        seconds = [list(map(measure_cpu_seconds, round_functions)) for _ in range(round_count - 1)]
    return [
        RoundCost(median_seconds, cost.bytes / round_count / 2**20, megabytes)
        for median_seconds, cost, megabytes in zip(
            np.median(seconds, axis=0), costs, added_megabytes, strict=True
        )
    ]


def compare_rounds(runner, client_count):
    """Return a table row with the cost of a plaintext round and of a secure one."""
    measure = partial(run_in_new_process, measure_rounds, runner, client_count)
    plain, secure = measure(ROUND_COUNTS[client_count], (False, True))
    # In a separate process, a secure round cannot reuse memory that a plaintext round has freed.
    secure_megabytes = measure(2, (True,))[0].added_megabytes
    traffic_ratio = secure.traffic_megabytes / plain.traffic_megabytes
    return {
        "Clients": client_count,
        "Plain, s": f"{plain.seconds:.2f}",
        "Secure, s": f"{secure.seconds:.2f} ({secure.seconds / plain.seconds:.2f}×)",
        "Plain, MB moved": f"{plain.traffic_megabytes:.1f}",
        "Secure, MB moved": f"{secure.traffic_megabytes:.1f} ({traffic_ratio:.2f}×)",
        "Added memory, plain and secure, MB": (
            f"{plain.added_megabytes:.0f} and {secure_megabytes:.0f}"
        ),
    }


def measure_masking(value_count, client_count):
    """Return a table row with the time of one client's step from floats to masked integers."""
    values = torch.randn(value_count) / 100
    private_keys = [X25519PrivateKey.generate() for _ in range(client_count)]
    public_keys = list(map(get_public_key, private_keys))
    masking = Masking(
        nonce="",
        public_keys=public_keys,
        sample_count=20_000,
        list_length=1,
        shapes={},
        extra_range_bits={},
    )
    local_config = build_local_config(TrainConfig())
    query = Train(weights={"w": torch.randn(value_count)}, local_config=local_config, seed=0)

    def mask_with_fedunlearn():
        update = Update(values={"w": values}, weight=2000)
        _, vector = fixed_point.encode_reply(update, query, masking)
        pairing, seed = Pairing(private_keys[0], public_keys, b""), os.urandom(32)
        vector.add_masks([(seed, 1), *pairing.get_masks()])
        return vector.to_tensors(), pairing.encrypt_seed(seed)

    flower_key = private_key_to_bytes(generate_key_pairs()[0])
    peer_keys = [public_key_to_bytes(generate_key_pairs()[1]) for _ in public_keys[1:]]

    def mask_with_flower():
        """Run the steps of `secaggplus_mod` in its stage of masked vectors."""
        masked = quantize(arithmetic.parameters_multiply([values.numpy()], 0.1), 8.0, 2**22)
        peer_seeds = [
            generate_shared_key(bytes_to_private_key(flower_key), bytes_to_public_key(peer_key))
            for peer_key in peer_keys
        ]
        for seed in [os.urandom(32), *peer_seeds]:
            mask = pseudo_rand_gen(seed, 2**32, [(value_count,)])
            masked = arithmetic.parameters_addition(masked, mask)
        return arithmetic.parameters_mod(masked, 2**32)

    functions = mask_with_fedunlearn, mask_with_flower
    durations = [list(map(measure_cpu_seconds, functions)) for _ in range(9)]
    fedunlearn_ms, flower_ms = 1000 * np.min(durations, axis=0)
    return {
        "Values": f"{value_count:,}",
        "Clients": client_count,
        "Flower's SecAgg+, ms": f"{flower_ms:.0f}",
        "fedunlearn, ms": f"{fedunlearn_ms:.1f} ({flower_ms / fedunlearn_ms:.1f}×)",
    }


def measure_scenario(runner, scenario, secure):
    """Return a table row with the metrics before and after the request of `scenario`."""
    overrides = [f"experiment={scenario}", "model=mlp", "train.rounds=30"]
    with TemporaryDirectory() as directory:
        run_directory = Path(directory, "run")
        runner.run_command("train", run_directory, *overrides, f"privacy.secure={secure}")
        runner.run_command("forget", run_directory, *overrides, "accept=true")
        before, after = json.loads((run_directory / "metrics.json").read_text())["models"]
    metrics = {
        "Test accuracy before": before["metrics"]["retain_test_accuracy"],
        "After": after["metrics"]["retain_test_accuracy"],
        "Forget accuracy after": after["metrics"]["forget_accuracy"],
        "Marks' z before": before["metrics"]["marks_z"],
        "z after": after["metrics"]["marks_z"],
    }
    return {
        "Scenario": scenario,
        "Sums": "masked" if secure else "plain",
        **{column: f"{value:.1f}" for column, value in metrics.items()},
        "Rounds": after["cost"]["rounds"],
        "Failed checks": sum(check["status"] == "fail" for check in after["checks"]),
    }


def main(runner):
    """Yield the tables."""
    cases = (207_000, 10), (207_000, 100), (11_000_000, 10)
    yield "masking", format_markdown(pd.DataFrame(measure_masking(*case) for case in cases))
    rows = [compare_rounds(runner, client_count) for client_count in ROUND_COUNTS]
    yield "secure rounds", format_markdown(pd.DataFrame(rows))
    rows = [
        measure_scenario(runner, name, secure) for name in SCENARIOS for secure in (False, True)
    ]
    yield "secure scenarios", format_markdown(pd.DataFrame(rows))
