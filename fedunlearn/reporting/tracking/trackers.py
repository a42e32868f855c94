"""One class for each tracking library. Each imports its library only when it is used."""

import os
import time
from pathlib import Path
from typing import Any, Protocol

DEFAULT_PROJECT_NAME = "fedunlearn"
# The libraries read these on import, and send telemetry without them.
TELEMETRY_OPT_OUT = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}


class Tracker(Protocol):
    """One run in a tracking library."""

    location: str  # where the user finds what was logged

    def __init__(self, name: str, settings: dict[str, Any]) -> None: ...

    def add_point(self, curve_key: str, step: int, value: float) -> None:
        """Log one point of a loss curve."""

    def add_results(self, metric_values: dict[str, float], statuses: dict[str, str]) -> None:
        """Log the command's final metrics and check statuses."""

    def close(self, succeeded: bool) -> None:
        """End the run."""


class TensorBoard:
    """Writes event files to `TENSORBOARD_LOGGING_DIR`, or to `tensorboard-logs`."""

    def __init__(self, name: str, settings: dict[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        log_directory = Path(os.environ.get("TENSORBOARD_LOGGING_DIR") or "tensorboard-logs", name)
        self.location = str(log_directory.expanduser())
        self.writer = SummaryWriter(self.location, flush_secs=5)
        self._add_text("settings", settings)

    def add_point(self, curve_key: str, step: int, value: float) -> None:
        """Log a scalar, and flush it so that the curve is live."""
        self.writer.add_scalar(curve_key, value, step)
        self.writer.flush()

    def add_results(self, metric_values: dict[str, float], statuses: dict[str, str]) -> None:
        """Log the metrics as scalars at step 0, and the statuses as text."""
        for key, value in metric_values.items():
            self.writer.add_scalar(key, value, 0)
        self._add_text("verdicts", statuses)

    def close(self, succeeded: bool) -> None:
        """Close the event file."""
        self.writer.close()

    def _add_text(self, tag: str, values: dict[str, Any]) -> None:
        """Log `values` as an indented block, which TensorBoard's Markdown shows verbatim."""
        self.writer.add_text(tag, "\n".join(f"    {key}: {value}" for key, value in values.items()))


class MLflow:
    """Logs through a separate client, which leaves the user's active run alone and adds no tags."""

    def __init__(self, name: str, settings: dict[str, Any]) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self.client = client = MlflowClient()
        experiment_name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_PROJECT_NAME
        experiment = client.get_experiment_by_name(experiment_name)
        experiment_id = (
            experiment.experiment_id if experiment else client.create_experiment(experiment_name)
        )
        self.run_id = client.create_run(experiment_id, run_name=name).info.run_id
        self.location = f"experiment {experiment_name}, run {name}"
        client.log_batch(
            self.run_id, params=[Param(key, str(value)) for key, value in settings.items()]
        )

    def add_point(self, curve_key: str, step: int, value: float) -> None:
        """Log a metric at `step`."""
        self.client.log_metric(self.run_id, curve_key, value, step=step)

    def add_results(self, metric_values: dict[str, float], statuses: dict[str, str]) -> None:
        """Log the metrics at step 0, and the statuses as tags."""
        from mlflow.entities import Metric, RunTag

        now = round(1000 * time.time())
        metrics = [Metric(key, value, now, 0) for key, value in metric_values.items()]
        tags = [RunTag(key, value) for key, value in statuses.items()]
        self.client.log_batch(self.run_id, metrics=metrics, tags=tags)

    def close(self, succeeded: bool) -> None:
        """Mark the run as finished or failed."""
        self.client.set_terminated(self.run_id, "FINISHED" if succeeded else "FAILED")


class WeightsAndBiases:
    """Logs offline unless `WANDB_MODE` is set."""

    def __init__(self, name: str, settings: dict[str, Any]) -> None:
        from wandb import Settings, init

        mode: Any = os.environ.get("WANDB_MODE") or "offline"
        # By default it also records the command line and the terminal, which contain ids and names.
        privacy_settings = Settings(
            console="off",
            disable_git=True,
            save_code=False,
            host="",
            silent=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
        )
        self.run = init(
            project=os.environ.get("WANDB_PROJECT") or DEFAULT_PROJECT_NAME,
            name=name,
            job_type=settings["command"],
            config=settings,
            mode=mode,
            reinit="create_new",
            settings=privacy_settings,
        )
        self.location = self.run.settings.sync_dir if self.run.offline else self.run.url or name
        self.run.define_metric("loss/*", step_metric="round")

    def add_point(self, curve_key: str, step: int, value: float) -> None:
        """Log `value`, with the round as its x-axis."""
        self.run.log({"round": step, curve_key: value})

    def add_results(self, metric_values: dict[str, float], statuses: dict[str, str]) -> None:
        """Log the metrics and the statuses in one row."""
        self.run.log({**metric_values, **statuses})

    def close(self, succeeded: bool) -> None:
        """Finish the run, with exit code 1 unless it has succeeded."""
        self.run.finish(exit_code=int(not succeeded))


TRACKERS: dict[str, type[Tracker]] = {
    "tensorboard": TensorBoard,
    "mlflow": MLflow,
    "wandb": WeightsAndBiases,
}
