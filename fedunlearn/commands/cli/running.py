"""Run a parsed command, from the shell or under `flwr run`."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from flwr.serverapp import Grid, ServerApp

from fedunlearn.commands.cli.arguments import parse_arguments
from fedunlearn.commands.cli.compose import SweepJob, plan_jobs
from fedunlearn.commands.cli.terminal import TerminalProgress, print_results, print_sweep
from fedunlearn.commands.context import Invocation, Supplied
from fedunlearn.commands.dispatch import execute_command
from fedunlearn.core import atomic
from fedunlearn.core.errors import InputError, Refused
from fedunlearn.reporting.sweep import SWEEP_REPORT, Sweep
from fedunlearn.storage.run_directory import REPORT


def run_jobs(command: str, sweep_directory: Path | None, jobs: Sequence[SweepJob]) -> int:
    """Run each job, write a sweep's report and tables, and return the exit code."""
    exit_code, job_results = 0, []
    for number, job in enumerate(jobs, start=1):
        if job.swept_values:
            values = " ".join(f"{key}={value}" for key, value in job.swept_values.items())
            print(f"\nJob {number} of {len(jobs)}: {values}")
        results = execute_command(
            Invocation(command, job.config, job.explicit_keys, TerminalProgress())
        )
        print_results(results)
        if results.models:
            print(f"Report: {Path(job.config.dir or '', REPORT)}")
            job_results.append((job.swept_values, results))
        if results.failed:
            exit_code = Refused.exit_code
    if sweep_directory is not None and job_results:
        sweep = Sweep(job_results)
        files = sweep.render_files()
        for name, content in files.items():
            atomic.write_file(sweep_directory / name, content)
        print_sweep(sweep)
        table_names = ", ".join(name for name in files if name != SWEEP_REPORT)
        print(f"Tables in {sweep_directory}: {table_names}")
        print(f"Report of the sweep: {sweep_directory / SWEEP_REPORT}")
    return exit_code


def run_command(text: str, grid: Grid) -> None:
    """Run a command such as `forget dir=/runs/a request.classes=[7]` on the nodes of `grid`."""
    arguments = parse_arguments(shlex.split(text))
    if arguments.multirun:
        raise InputError(
            "Sweeps need the fedunlearn command, not flwr run.", code="sweep-unsupported"
        )
    _, (job,) = plan_jobs(arguments)
    if job.config.dir:
        print(f"Run directory: {Path(job.config.dir).expanduser().absolute()}")
    progress, supplied = TerminalProgress(), Supplied(grid=grid)
    results = execute_command(
        Invocation(arguments.command, job.config, job.explicit_keys, progress, supplied)
    )
    print_results(results)
    if results.failed:
        raise Refused(results.headline, code="checks-failed")


def server_app(key: str = "command") -> ServerApp:
    """Create a ServerApp that runs the command under `key` in its run config."""
    app = ServerApp()
    app.main()(lambda grid, context: run_command(str(context.run_config[key]), grid))
    return app
