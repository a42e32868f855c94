"""The time, memory and error of Hessian diagonals against BackPACK's, on one thread or the GPU."""

import warnings
from functools import partial

import pandas as pd
import torch
from torch import nn

from benchmarks.backpack_reference import compute_backpack_diagonal, extend_model
from benchmarks.measurement import measure_peak_tensor_megabytes, measure_seconds
from benchmarks.scenarios import format_markdown
from benchmarks.trained_models import CASES, LOCAL_CONFIG, load_trained_model
from fedunlearn import hessian_diagonal
from fedunlearn.numerics.models.batching import choose_device, move_model_to_device
from fedunlearn.numerics.training.local import train_epochs

# The sample count of the exact diagonals, and the batch sizes of which BackPACK gets the fastest.
SIZES = {
    "mlp": (8192, (256, 1024, 4096)),
    "small_cnn": (512, (16, 32, 64, 128)),
    "fedavg_cnn": (64, (8, 16, 64)),
    "resnet18": (32, (4, 16, 32)),
}


def compute_max_relative_error(model, x, y, batch_size):
    """Return the largest difference from BackPACK, relative to its tensor's largest entry."""
    actual = hessian_diagonal(model, [(x, y)], "exact")
    expected = compute_backpack_diagonal(extend_model(model), x, y, batch_size)
    return max(
        float((actual[name] - expected[name]).abs().max() / expected[name].abs().max())
        for name in actual
    )


def measure_model(runner, name):
    """Return the table row of the model `name`. Times are in milliseconds per sample."""
    device = choose_device("auto")
    model, x, y = load_trained_model(name, runner.data_root, runner.cache_directory / "bench")
    model, x, y = model.to(device), x.to(device), y.to(device)
    if name == "mlp":
        model[0] = nn.Flatten()  # BackPACK identifies layers by their exact class
    sample_count, batch_sizes = SIZES[name]
    if device.type == "cuda":
        sample_count = min(16 * sample_count, len(x))
        batch_sizes = [size * 8 for size in batch_sizes]
    small_batch, large_batch, client_batch = (
        (x[:count], y[:count])
        for count in (sample_count, 4 * sample_count, max(sample_count, 2000))
    )
    run_backpack = partial(compute_backpack_diagonal, extend_model(model), *small_batch)

    def time_per_sample(function, batch, repeat_count=1):
        return 1e3 * measure_seconds(function, repeat_count) / len(batch[0])

    def time_fastest_batch_size(monte_carlo):
        return min(
            (time_per_sample(partial(run_backpack, size, monte_carlo), small_batch), size)
            for size in batch_sizes
        )

    backpack_exact_ms, batch_size = time_fastest_batch_size(monte_carlo=False)
    backpack_mc_ms, _ = time_fastest_batch_size(monte_carlo=True)
    exact_ms = time_per_sample(lambda: hessian_diagonal(model, [large_batch], "exact"), large_batch)
    default_ms = time_per_sample(lambda: hessian_diagonal(model, [client_batch]), client_batch, 2)
    error = compute_max_relative_error(model, *small_batch, batch_size)
    backpack_megabytes = measure_peak_tensor_megabytes(lambda: run_backpack(batch_size), device)
    exact_megabytes = measure_peak_tensor_megabytes(
        lambda: hessian_diagonal(model, [small_batch], "exact"), device
    )
    indices, transform = torch.arange(len(large_batch[0])), move_model_to_device(model, x, device)
    training_ms = time_per_sample(
        lambda: train_epochs(model, transform, x.cpu(), y.cpu(), indices, LOCAL_CONFIG), large_batch
    )
    return {
        "Model": name,
        "BackPACK exact, ms": f"{backpack_exact_ms:.3g}",
        "BackPACK MC, ms": f"{backpack_mc_ms:.3g}",
        "`exact`, ms": f"{exact_ms:.3g} ({backpack_exact_ms / exact_ms:.1f}×)",
        "Default, ms": f"{default_ms:.3g} ({backpack_exact_ms / default_ms:.0f}×)",
        "Default against MC": f"{backpack_mc_ms / default_ms:.1f}×",
        "Default, in epochs": f"{default_ms / training_ms:.2f}",
        "Largest error": f"{error:.0e}",
        "Peak MB, theirs / ours": f"{backpack_megabytes:.0f} / {exact_megabytes:.0f}",
    }


def main(runner):
    """Yield the table."""
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Full backward hook")
    rows = [measure_model(runner, name) for name in CASES]
    yield "curvature", format_markdown(pd.DataFrame(rows))
