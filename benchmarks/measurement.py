"""Measure the wall time and the peak memory of a function call."""

import multiprocessing
import re
import time
from pathlib import Path

import torch


def measure_call_seconds(function):
    """Return the time of one call."""
    start_time = time.perf_counter()
    function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start_time


def measure_seconds(function, repeat_count=2):
    """Return the shortest time of `repeat_count` calls, after one call of warm-up."""
    return min([measure_call_seconds(function) for _ in range(repeat_count + 1)][1:])


def read_memory_megabytes(field, pid="self"):
    """Return a memory field of the process's status, such as VmRSS. Linux only."""
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def measure_added_megabytes(function):
    """Return how far this process's resident memory rises during `function`."""
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    initial_megabytes = read_memory_megabytes("VmRSS")
    function()
    return read_memory_megabytes("VmHWM") - initial_megabytes


def run_in_new_process(function, *arguments):
    """Return `function(*arguments)`, computed in a spawned process."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def measure_peak_tensor_megabytes(function, device):
    """Return the peak size of the tensors of `function`, without the allocator's cache."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        function()
        return (torch.cuda.max_memory_allocated() - initial_bytes) / 2**20
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        function()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    byte_deltas = [event.nbytes() for event in events if event.name() == "[memory]"]
    return float(torch.tensor(byte_deltas).cumsum(0).max()) / 2**20
