"""Send a command's loss curves and results to the trackers that `track` names."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from fedunlearn.core.config.schema import Config
from fedunlearn.core.errors import InputError
from fedunlearn.core.progress import Progress, log
from fedunlearn.core.results import Results
from fedunlearn.reporting.tracking import loggable
from fedunlearn.reporting.tracking.trackers import TELEMETRY_OPT_OUT, TRACKERS, Tracker


def run_with_trackers(
    run_command: Callable[[Progress], Results],
    command: str,
    config: Config,
    run_directory: Path,
    base_progress: Progress,
) -> Results:
    """Call `run_command`, and send its progress and results to the trackers in `config.track`."""
    if not config.track:
        return run_command(base_progress)
    progress, succeeded = TrackedProgress(base_progress), False
    try:
        progress.start_trackers(command, config, run_directory)
        results = run_command(progress)
        metrics, statuses = loggable.get_loggable_results(results)
        progress.call_trackers(lambda tracker: tracker.add_results(metrics, statuses))
        succeeded = not results.failed
        return results
    finally:
        progress.call_trackers(lambda tracker: tracker.close(succeeded))


class TrackedProgress(Progress):
    """Forwards all progress to `base_progress`, and logs a curve for each stage with rounds."""

    def __init__(self, base_progress: Progress) -> None:
        self.base_progress = base_progress
        self.trackers: dict[str, Tracker] = {}
        self.stages: list[str] = []
        self.curve_keys: set[str] = set()
        self.stage_path, self.curve_key, self.last_round = "", "", 0

    def start_trackers(self, command: str, config: Config, run_directory: Path) -> None:
        """Start a run in each tracker of `config.track`, or raise `InputError`."""
        names = list(dict.fromkeys(config.track))
        if missing_names := [name for name in names if not _is_installed(name)]:
            extras = ",".join(missing_names)
            raise InputError(
                f"track=[{extras}] needs: pip install 'fedunlearn[{extras}]'",
                code="missing-dependency",
            )
        for variable, value in TELEMETRY_OPT_OUT.items():
            os.environ.setdefault(variable, value)
        settings = loggable.get_loggable_settings(command, config)
        run_name = loggable.get_run_name(command, run_directory, settings)
        for name in names:
            try:
                self.trackers[name] = TRACKERS[name](run_name, settings)
            except Exception as error:  # each library has different exception types
                raise InputError(
                    f"Cannot start tracking with {name}: {error}", code="tracker-start-failed"
                ) from error
            self.note(f"Tracking with {name}: {self.trackers[name].location}")

    def call_trackers(self, action: Callable[[Tracker], None]) -> None:
        """Apply `action` to each tracker. A failing tracker is dropped without raising."""
        for name, tracker in list(self.trackers.items()):
            try:
                action(tracker)
            except Exception as error:
                log.exception("Tracking with %s failed", name)
                with suppress(Exception):  # it may still be able to mark its run as failed
                    self.trackers.pop(name).close(succeeded=False)
                self.note(f"Tracking with {name} has stopped, and the command continues: {error}")

    @contextmanager
    def stage(self, title: str, total: int | None = None) -> Iterator[Callable[[], None]]:
        """Track the nested stage titles, which form the key of a curve."""
        self.stages.append(loggable.sanitize_key(title))
        try:
            with self.base_progress.stage(title, total) as advance:
                yield advance
        finally:
            self.stages.pop()

    def note(self, text: str) -> None:
        """Forward a note, which no tracker receives."""
        self.base_progress.note(text)

    def round_finished(self, number: int, loss: float) -> None:
        """Add the round's loss to the current stage's curve."""
        self.base_progress.round_finished(number, loss)
        stage_path = "/".join(["loss", *self.stages])
        if stage_path != self.stage_path or number <= self.last_round:  # a retry starts a new curve
            self.curve_key = loggable.reserve_unique_key(stage_path, self.curve_keys)
        self.stage_path, self.last_round = stage_path, number
        self.call_trackers(lambda tracker: tracker.add_point(self.curve_key, number, loss))


def _is_installed(library: str) -> bool:
    """Return whether `library` is installed. A log directory such as `wandb/` has no origin."""
    spec = find_spec(library)
    return spec is not None and spec.origin is not None
