"""The `fedunlearn` command."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict

from fedunlearn.commands.cli.receipt_commands import RECEIPT_COMMANDS, run_receipt_command
from fedunlearn.core.errors import FedUnlearnError

INTERRUPTED_EXIT_CODE = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code. Slow imports follow argument validation."""
    try:
        argv = sys.argv[1:] if argv is None else argv
        if argv and argv[0] in RECEIPT_COMMANDS:
            return run_receipt_command(argv[0], argv[1:])
        from fedunlearn.commands.cli.arguments import DEPLOY_COMMAND, parse_arguments

        if argv and argv[0] == DEPLOY_COMMAND:
            from fedunlearn.commands.cli.deploy import run_deploy

            return run_deploy(argv[1:])
        arguments = parse_arguments(argv)
        from omegaconf import OmegaConf

        from fedunlearn.commands.cli.compose import plan_jobs

        sweep_directory, jobs = plan_jobs(arguments)
        if arguments.cfg:
            print(OmegaConf.to_yaml(asdict(jobs[0].config)), end="")
            return 0
        from fedunlearn.commands.lock_free import LOCK_FREE_COMMANDS

        if run_lightweight_command := LOCK_FREE_COMMANDS.get(arguments.command):
            for job in jobs:
                results = run_lightweight_command(job.config, job.explicit_keys)
                print(results.headline, *(f"Note: {text}" for text in results.notes), sep="\n")
            return 0
        from fedunlearn.commands.cli.running import run_jobs

        return run_jobs(arguments.command, sweep_directory, jobs)
    except (FedUnlearnError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return getattr(error, "exit_code", FedUnlearnError.exit_code)
    except KeyboardInterrupt:
        print(
            "Interrupted. The run directory is intact: run the command again to resume.",
            file=sys.stderr,
        )
        return INTERRUPTED_EXIT_CODE


def run_program() -> None:
    """Run the console script, with rare garbage collection: PyTorch's import creates no garbage."""
    gc.set_threshold(200_000, 20, 20)
    atexit.register(_skip_final_garbage_collection)  # registered first, so it runs last
    sys.exit(main())


def _skip_final_garbage_collection() -> None:
    """Skip the collection at exit, which takes 1-2 s, and silence Triton's leak reports."""
    gc.freeze()
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
