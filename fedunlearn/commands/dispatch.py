"""Execute one command. The command line, the Python API and `flwr run` all start here."""

from collections.abc import Callable
from dataclasses import replace

from fedunlearn.commands import admit, adopt, audit, forget, train
from fedunlearn.commands.context import CommandOptions, Context, Invocation, open_context
from fedunlearn.commands.lock_free import LOCK_FREE_COMMANDS
from fedunlearn.core.results import Results
from fedunlearn.reporting.tracking.progress import run_with_trackers
from fedunlearn.storage.run_directory import IntegrityError

type Command = tuple[Callable[[Context], Results], CommandOptions]

COMMANDS: dict[str, Command] = {
    "train": (train.run_train, train.OPTIONS),
    "adopt": (adopt.run_adopt, adopt.OPTIONS),
    "forget": (forget.run_forget, forget.OPTIONS),
    "admit": (admit.run_admit, admit.OPTIONS),
    "audit": (audit.run_audit, audit.OPTIONS),
}


def execute_command(invocation: Invocation) -> Results:
    """Open the run with the command's options, and run the command with the configured trackers."""
    name = invocation.command
    if name in LOCK_FREE_COMMANDS:
        return LOCK_FREE_COMMANDS[name](invocation.config, invocation.explicit_keys)
    run_command, options = COMMANDS.get(name) or _load_experiment_command(name)
    try:
        with open_context(invocation, options) as context:
            results = run_with_trackers(
                lambda progress: run_command(replace(context, progress=progress)),
                name,
                context.config,
                context.run.directory.path,
                context.progress,
            )
            return replace(results, notes=[*results.notes, *context.receipts.notes])
    except IntegrityError as error:
        if not options.reports_integrity_errors:
            raise
        return Results(command=name, headline=f"The run fails its {name}. {error}", failed=True)


def _load_experiment_command(name: str) -> Command:
    from fedunlearn.commands.experiments import compare  # scikit-learn is slow to import

    return {
        "run": (compare.run_demo, compare.DEMO_OPTIONS),
        "compare": (compare.run_compare, compare.EXPERIMENT_OPTIONS),
    }[name]
