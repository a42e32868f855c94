"""A simulated round in fedunlearn, pfl and stock Flower, on the same model and made-up data.

pfl declares no support for this Python, and its dependencies would downgrade ours. So install the
Makefile's `PFL_PACKAGES` with `pip install --ignore-requires-python --no-deps`. It gets its fastest
configuration that was found: data as tensors on the device, a fused optimizer, and no evaluation.
All three train in float32, and fedunlearn has its default settings otherwise.

To run a part: `python -m benchmarks.simulators --device cuda --cases mlp500 --simulators pfl`.
"""

import argparse
import asyncio
import multiprocessing
import sys
import time
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import import_module
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import fedunlearn
from benchmarks.measurement import read_memory_megabytes, run_in_new_process
from benchmarks.scenarios import format_markdown
from fedunlearn.core.process_settings import override_environment
from fedunlearn.core.progress import Progress
from fedunlearn.numerics.models import architectures

CLASS_COUNT, LR, MOMENTUM = 10, 0.01, 0.9
MODEL_ARGUMENTS = {"mlp": {"hidden": [58]}, "resnet18": {"norm_groups": 2}}
WARM_UP_ROUND_COUNT, REPEAT_COUNT, STREAM_COUNT = 2, 3, 10


@dataclass(frozen=True)
class Case:
    """A federation in which every client trains for one epoch in every round."""

    title: str
    model_name: str
    shape: tuple[int, ...]
    client_count: int
    row_count: int  # of each client
    batch_size: int
    round_count: int = 5  # that are timed

    def build_model(self):
        """Return the model, with the same initial weights on each call."""
        torch.manual_seed(0)
        arguments = MODEL_ARGUMENTS.get(self.model_name, {})
        return architectures.BUILT_IN[self.model_name](self.shape, CLASS_COUNT, **arguments)

    def generate_rows(self, client_index):
        """Return a client's inputs and labels."""
        generator = np.random.default_rng(client_index)
        x = generator.standard_normal((self.row_count, *self.shape), np.float32)
        return x, x.reshape(len(x), -1)[:, :CLASS_COUNT].argmax(1)


CASES = {
    "mlp500": Case("MLP, 500 clients of 60 rows", "mlp", (64,), 500, 60, 20),
    "cnn10": Case("Small CNN, 10 clients of 600 rows", "cnn", (1, 28, 28), 10, 600, 64),
    "cnn100": Case("Small CNN, 100 clients of 60 rows", "cnn", (1, 28, 28), 100, 60, 20),
    "resnet10": Case("ResNet-18, 10 clients of 640 rows", "resnet18", (3, 32, 32), 10, 640, 32, 3),
}
DEFAULT_CASES = ("mlp500", "cnn10", "cnn100")  # a round of ResNet-18 takes minutes on a CPU
MEMORY_CLIENT_COUNTS = (1000, 10_000)


class RoundTimer(Progress):
    """Records the time at which each round ends."""

    def __init__(self, clock):
        self.clock, self.timestamps = clock, []

    def round_finished(self, *_):
        """Record the time, once the GPU is idle."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.timestamps.append(self.clock())

    def compute_median_seconds(self):
        """Return the median time of the rounds after the warm-up."""
        return median(np.diff(self.timestamps[WARM_UP_ROUND_COUNT - 1 :]))


def time_fedunlearn(case, device, timer, streams=0):
    """Train through `Run.train`. The holdout is off, so that all simulators train on all rows."""
    clients = {str(index): case.generate_rows(index) for index in range(case.client_count)}
    run = fedunlearn.Run(
        case.build_model(),
        clients,
        progress=timer,
        data={"holdout": 0},
        engine={"name": "inline", "device": device, "threads": 1, "streams": streams},
    )
    run.train(
        rounds=WARM_UP_ROUND_COUNT + case.round_count,
        batch_size=case.batch_size,
        lr=LR,
        mixed_precision=False,
    )
    return timer.compute_median_seconds()


def time_pfl(case, device, timer, memory_format=torch.preserve_format):
    """Train with pfl's `FederatedAveraging`, with the convolutions in `memory_format`."""
    with override_environment({"PFL_PYTORCH_DEVICE": device}):
        multiprocessing.current_process().name = "MainProcess"  # pfl starts in no other
        asyncio.set_event_loop(asyncio.new_event_loop())
        from pfl.aggregate.simulate import SimulatedBackend
        from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
        from pfl.callback.base import TrainingProcessCallback
        from pfl.data import FederatedDataset
        from pfl.data.dataset import Dataset
        from pfl.data.sampling import get_user_sampler
        from pfl.hyperparam import NNTrainHyperParams
        from pfl.metrics import Metrics
        from pfl.model.pytorch import PyTorchModel

        class TimingCallback(TrainingProcessCallback):
            def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
                timer.round_finished()
                return False, Metrics()

        torch.set_num_threads(1)
        model = case.build_model().to(device, memory_format=memory_format)
        model.loss = lambda x, y: F.cross_entropy(model(x), y)
        model.metrics = lambda x, y: {}
        datasets = [
            Dataset(load_tensors(case, index, device)) for index in range(case.client_count)
        ]
        sampler = get_user_sampler("minimize_reuse", list(range(case.client_count)))
        round_count = WARM_UP_ROUND_COUNT + case.round_count
        FederatedAveraging().run(
            NNAlgorithmParams(
                central_num_iterations=round_count,
                evaluation_frequency=round_count + 1,  # only in the first round
                train_cohort_size=case.client_count,
                val_cohort_size=0,
            ),
            SimulatedBackend(FederatedDataset(datasets.__getitem__, sampler), None),
            PyTorchModel(
                model,
                partial(torch.optim.SGD, momentum=MOMENTUM, fused=True),
                torch.optim.SGD(model.parameters(), 1.0),
            ),
            NNTrainHyperParams(
                local_num_epochs=1, local_learning_rate=LR, local_batch_size=case.batch_size
            ),
            callbacks=[TimingCallback()],
            send_metrics_to_platform=False,
        )
    return timer.compute_median_seconds()


@cache
def load_tensors(case, client_index, device):
    """Return a client's inputs and labels on `device`. Each process generates them once."""
    return tuple(torch.from_numpy(array).to(device) for array in case.generate_rows(client_index))


def time_flower(case, device, timer):
    """Train as Flower's quickstart does, without evaluation or disk reads, on one Ray worker."""
    from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
    from flwr.clientapp import ClientApp
    from flwr.serverapp import ServerApp
    from flwr.serverapp.strategy import FedAvg
    from flwr.simulation import run_simulation

    client, server = ClientApp(), ServerApp()

    @client.train()
    def train_client(message, context):
        from benchmarks.simulators import load_tensors  # the worker's cache, not a pickled copy

        dataset = TensorDataset(*load_tensors(case, context.node_config["partition-id"], "cpu"))
        model = case.build_model().to(device)
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        optimizer = torch.optim.SGD(model.parameters(), LR, MOMENTUM, fused=True)
        for x, y in DataLoader(dataset, case.batch_size, shuffle=True):
            optimizer.zero_grad()
            F.cross_entropy(model(x.to(device)), y.to(device)).backward()
            optimizer.step()
        counts = MetricRecord({"num-examples": len(dataset)})
        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": counts})
        return Message(content, reply_to=message)

    @server.main()
    def run_server(grid, context):
        node_count = case.client_count
        strategy = FedAvg(
            fraction_evaluate=0, min_available_nodes=node_count, min_train_nodes=node_count
        )
        strategy.start(
            grid,
            ArrayRecord(case.build_model().state_dict()),
            WARM_UP_ROUND_COUNT + case.round_count,
            evaluate_fn=lambda number, _: timer.round_finished() if number else None,
        )

    timer.clock = time.perf_counter  # the clients run in another process
    with (
        TemporaryDirectory() as home,
        override_environment({"HOME": home, "OMP_NUM_THREADS": "1"}),
    ):
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # keeps Ray on loopback
        resources = {"num_cpus": 1, "num_gpus": float(device == "cuda")}
        backend = {"client_resources": resources, "init_args": {"num_cpus": 1}}
        run_simulation(server, client, case.client_count, backend_config=backend)
    return timer.compute_median_seconds()


SIMULATORS = {
    "fedunlearn": time_fedunlearn,
    "streams": partial(time_fedunlearn, streams=STREAM_COUNT),
    "pfl": time_pfl,
    "pfl_channels_last": partial(time_pfl, memory_format=torch.channels_last),
    "flower": time_flower,
}


def measure_memory(client_count, device):
    """Return a table row with the memory of `Run.train` on `client_count` clients of `mlp500`."""
    case = replace(CASES["mlp500"], client_count=client_count, round_count=2)
    initial_megabytes = read_memory_megabytes("VmRSS")
    seconds = time_fedunlearn(case, device, RoundTimer(time.perf_counter))
    return {
        "Clients": client_count,
        "Their inputs, MB": f"{case.generate_rows(0)[0].nbytes * client_count / 2**20:.0f}",
        "Peak added memory, MB": f"{read_memory_megabytes('VmHWM') - initial_megabytes:.0f}",
        "A round, s": f"{seconds:.2f}",
    }


def compare_simulators(case, simulator_names, device, clock):
    """Return a table row with each simulator's median seconds, and their ratio to the first one's.

    The simulators take turns, because the speed of a virtual machine drifts.
    """
    is_skipped = {"streams": device != "cuda", "pfl_channels_last": len(case.shape) == 1}
    timings = {name: [] for name in simulator_names if not is_skipped.get(name)}
    for _, name in product(range(REPEAT_COUNT), timings):
        timings[name].append(run_in_new_process(SIMULATORS[name], case, device, RoundTimer(clock)))
        print(case.title, name, f"{timings[name][-1]:.3f} s", sep=": ", file=sys.stderr, flush=True)
    (first_name, first_seconds), *others = ((name, median(s)) for name, s in timings.items())
    return {"Round": case.title, f"{first_name}, s": f"{first_seconds:.3f}"} | {
        f"{name}, s": f"{seconds:.3f} ({seconds / first_seconds:.1f}×)" for name, seconds in others
    }


def main(
    runner=None,
    device="cpu",
    cases=DEFAULT_CASES,
    simulators=tuple(SIMULATORS),
    memory_clients=MEMORY_CLIENT_COUNTS,
    clock=time.perf_counter,
):
    """Yield the tables."""
    if rows := [compare_simulators(CASES[name], simulators, device, clock) for name in cases]:
        yield "rounds", format_markdown(pd.DataFrame(rows).fillna(""))
    if rows := [run_in_new_process(measure_memory, count, device) for count in memory_clients]:
        yield "many_clients", format_markdown(pd.DataFrame(rows))


def run_command_line():
    """Print the tables for the device, cases and simulators that the command line names."""
    parser = argparse.ArgumentParser("python -m benchmarks.simulators", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--cases", nargs="*", choices=CASES, default=DEFAULT_CASES)
    parser.add_argument("--simulators", nargs="+", choices=SIMULATORS, default=SIMULATORS)
    parser.add_argument("--memory-clients", nargs="*", type=int, default=MEMORY_CLIENT_COUNTS)
    parser.add_argument(
        "--cpu-time",
        dest="clock",
        action="store_const",
        const=time.process_time,
        default=time.perf_counter,
        help="measure CPU time, for a busy machine. Flower is always measured in wall time",
    )
    for _, table in main(**vars(parser.parse_args())):
        print(table, end="\n\n", flush=True)


if __name__ == "__main__":
    import_module("benchmarks.simulators").run_command_line()  # Ray's workers import it by name
