"""The Python API. Each command is a method of `Run`, and returns a result with pandas tables."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
from flwr.serverapp import Grid
from torch import nn

from fedunlearn.commands.coefficients import read_coefficients
from fedunlearn.commands.context import Invocation, Supplied, open_context
from fedunlearn.commands.dispatch import execute_command
from fedunlearn.commands.experiments import EXPERIMENT_OPTIONS
from fedunlearn.commands.request_arguments import build_request_settings, convert_to_list
from fedunlearn.commands.salt import list_salts
from fedunlearn.commands.serve import resolve_data_settings, run_export
from fedunlearn.commands.setup.preflight import prepare_federation, resolve_request
from fedunlearn.commands.status import RunStatus, get_status
from fedunlearn.core.config.fields import dump_record
from fedunlearn.core.config.loading import load_config
from fedunlearn.core.config.schema import SUPPLIED_MODEL
from fedunlearn.core.config.variants import assign_function_names
from fedunlearn.core.errors import Refused
from fedunlearn.core.progress import Progress
from fedunlearn.core.quality import Quality
from fedunlearn.core.removal import Removal
from fedunlearn.core.results import ORIGINAL, RETRAINED, Results
from fedunlearn.federation.server.federation import Federation
from fedunlearn.numerics.models.weights import Weights
from fedunlearn.reporting import summaries
from fedunlearn.reporting.table import build_results_table
from fedunlearn.runtime.engines.simulation import start_engine
from fedunlearn.serving.inputs import convert_inputs
from fedunlearn.serving.prediction_files import predict_file
from fedunlearn.serving.served_model import ServedModel
from fedunlearn.storage.checkpoints import extract_tensors
from fedunlearn.storage.model_files import load_model
from fedunlearn.storage.run_directory import REPORT, RunDirectory

MethodChoice = str | Mapping[str, Any] | Callable[..., Weights]
Samples = Mapping[Any, Iterable[object]] | str | PathLike[str] | None
SubjectIds = Iterable[object] | int | PathLike[str] | None
Checkpoint = Mapping[str, Any] | Sequence[Any] | str | PathLike[str]


@dataclass(frozen=True)
class Result:
    """The result of a command. `details` is the content of `metrics.json`."""

    details: Results
    report: Path

    @property
    def table(self) -> pd.DataFrame:
        """Return the metrics, with one row for each model, indexed by its name."""
        return (
            build_results_table(self.details).set_index("name")
            if self.details.models
            else pd.DataFrame()
        )

    @property
    def checks(self) -> pd.DataFrame:
        """Return a table with one row for each check of each model."""
        models = summaries.select_evaluated_models(self.details)
        return pd.DataFrame(
            {"model": model.name} | dump_record(check) for model in models for check in model.checks
        )

    @property
    def removal(self) -> Removal | None:
        """Return the evidence that the data has gone, or None if no request was committed."""
        return self.details.removal

    @property
    def quality(self) -> Quality | None:
        """Return whether the model is still good, or None if no request has replaced it."""
        return self.details.quality

    @property
    def failed(self) -> bool:
        """Return whether the request was refused, or the audit failed."""
        return self.details.failed

    def __repr__(self) -> str:
        return "\n".join([self.details.headline, *(f"Note: {note}" for note in self.details.notes)])


class Run:
    """A federation with its model and its ledger.

    `model` is an `nn.Module`, which is copied and never changed, or a built-in model's name.
    `clients` maps names to data: a `Dataset`, arrays `(x, y)`, a data frame or a path. `settings`
    are the command line's, with a dict for each section: `train={"rounds": 10}`. Without `dir`,
    the run uses a temporary directory for this object's lifetime. In a ServerApp, the
    clients are the nodes of `grid`, and `nodes` is how many to wait for.
    """

    def __init__(
        self,
        model: nn.Module | str | Mapping[str, Any] | None = None,
        clients: Mapping[Any, Any] | None = None,
        *,
        test: Any = None,
        dir: str | PathLike[str] | None = None,
        progress: Progress | None = None,
        grid: Grid | None = None,
        nodes: int | None = None,
        **settings: Any,
    ) -> None:
        if dir is None:
            self._temporary_directory = TemporaryDirectory(prefix="fedunlearn-")
            dir = self._temporary_directory.name
        self.dir, self.progress = Path(dir).expanduser().absolute(), progress or Progress()
        module = model if isinstance(model, nn.Module) else None
        self.supplied = Supplied(model=module, clients=clients, test=test, grid=grid, nodes=nodes)
        self.settings = [settings | {"dir": str(self.dir)}]
        if not RunDirectory(self.dir).exists:
            self.settings[:0] = [{} if module is None else {"model": SUPPLIED_MODEL}]
        if model is not None and module is None:
            self.settings.append({"model": model})
        if clients is not None:
            self.settings.append({"data": "files"})
        load_config(self.settings)

    def __fspath__(self) -> str:
        """Return the run's directory, so that `inherit_requests` takes a `Run`."""
        return str(self.dir)

    @property
    def model(self) -> nn.Module:
        """Return a copy of the current model, on the CPU and in eval mode."""
        return load_model(self.dir, self.supplied.model)

    @property
    def ledger(self) -> pd.DataFrame:
        """Return the ledger, with one row for each entry."""
        return pd.DataFrame(map(dump_record, RunDirectory(self.dir).read_ledger()))

    @property
    def coefficients(self) -> pd.DataFrame:
        """Return the coefficients of `model=linear` by column name, with odds or hazard ratios."""
        return read_coefficients(RunDirectory(self.dir))

    def predict(self, rows: Any) -> pd.DataFrame:
        """Return probabilities, or regression values, for a path, a data frame or model inputs.

        The result has the index of a data frame, and for a path the ids of its rows.
        """
        served = ServedModel.load(RunDirectory(self.dir), self.supplied.model)
        served.require_tabular_outputs("Call run.model directly.")
        data = resolve_data_settings(served.manifest, *load_config(self.settings))
        if isinstance(rows, str | PathLike):
            keys, predictions = predict_file(served, Path(rows).expanduser(), data)
            return predictions.set_index([keys[name] for name in keys] or predictions.index)
        x = convert_inputs(rows, served.spec, data, "The input")
        index = rows.index if isinstance(rows, pd.DataFrame) else None
        return served.compute_prediction_table(x, index)

    def export(self, output: str | PathLike[str]) -> Result:
        """Write the current model to the ONNX file `output`, with a signed record beside it."""
        config, explicit_keys = load_config([*self.settings, {"output": fspath(output)}])
        return Result(run_export(config, explicit_keys, self.supplied.model), self.dir / REPORT)

    def train(self, **settings: Any) -> Result:
        """Start, resume or extend training, with `train` settings such as `rounds=10`."""
        result = self._execute("train", {"train": settings})
        self.settings.append({"train": settings})
        return result

    def adopt(self, weights: Checkpoint | None = None, initial: Checkpoint | None = None) -> Result:
        """Create the run from trained `weights` (default: the model's) and their `initial` ones."""
        if weights is None and self.supplied.model is not None:
            weights = self.supplied.model.state_dict()
        paths, tensors = {}, {}
        for key, checkpoint in (("weights", weights), ("initial", initial)):
            if isinstance(checkpoint, str | PathLike):
                paths[key] = fspath(checkpoint)
            elif checkpoint is not None:
                tensors[key] = extract_tensors(checkpoint, key)
        result = self._execute("adopt", paths, **tensors)
        for layer in self.settings:  # accepting a weak model must not accept later failed checks
            layer.pop("accept", None)
        return result

    def submit(
        self,
        *,
        clients: Iterable[object] = (),
        classes: Iterable[object] = (),
        samples: Samples = None,
        subject_ids: SubjectIds = (),
        corrected: bool = False,
        ticket: str | None = None,
        **settings: Any,
    ) -> Result:
        """Queue a request for `forget()`. It works while another command runs."""
        request = build_request_settings(clients, classes, samples, subject_ids, ticket, corrected)
        return self._execute("submit", {"request": request}, settings)

    def cancel(self, ticket: str) -> Result:
        """Remove the pending request with `ticket` from the queue."""
        return self._execute("cancel", {"request": {"ticket": ticket}})

    def status(self) -> RunStatus:
        """Return the status, with tables of `clients` and `requests`. It queries no client."""
        return get_status(str(self.dir))

    def list_salts(self, subject_id: object) -> pd.DataFrame:
        """Return the `salt` with which each `receipt` shows that it covers `subject_id`."""
        return pd.DataFrame(list_salts(str(self.dir), str(subject_id)))

    def admit(
        self,
        *,
        clients: Iterable[object] = (),
        classes: Iterable[object] = (),
        samples: Samples = None,
        subject_ids: SubjectIds = (),
        ticket: str | None = None,
        **settings: Any,
    ) -> Result:
        """Allow later training on forgotten data, and record that in the ledger."""
        request = build_request_settings(clients, classes, samples, subject_ids, ticket)
        return self._execute("admit", {"request": request}, settings)

    def forget(
        self,
        *,
        clients: Iterable[object] = (),
        classes: Iterable[object] = (),
        samples: Samples = None,
        subject_ids: SubjectIds = (),
        corrected: bool = False,
        ticket: str | None = None,
        method: MethodChoice = "auto",
        **settings: Any,
    ) -> Result:
        """Process the given request, or all pending ones if none is given.

        `samples` are ids by client, and `subject_ids` are ids at whichever clients have them. With
        `corrected`, their rows were edited: the old versions leave the model, and the new ones stay
        in training. If a check fails, the model is unchanged and `Refused` is raised.
        """
        request = build_request_settings(clients, classes, samples, subject_ids, ticket, corrected)
        result = self._execute("forget", {"request": request, "method": method}, settings)
        if result.failed:
            raise Refused(result.details.headline, result, code="checks-failed")
        if "train" in settings:  # later calls must keep this correction of the training settings
            self.settings.append({"train": settings["train"]})
        return result

    def compare(
        self,
        methods: Iterable[str | Callable[..., Weights]] = (),
        *,
        clients: Iterable[object] = (),
        classes: Iterable[object] = (),
        samples: Samples = None,
        subject_ids: SubjectIds = (),
        **settings: Any,
    ) -> Result:
        """Compare `methods` with retraining, without changing the model or the ledger."""
        request, grids = (
            build_request_settings(clients, classes, samples, subject_ids),
            settings.get("settings", {}),
        )
        names, settings["settings"] = assign_function_names(
            convert_to_list(methods), grids, (ORIGINAL, RETRAINED)
        )
        return self._execute("compare", {"request": request, "methods": names}, settings)

    def audit(self, **settings: Any) -> Result:
        """Verify the run's files, and check the current model against every past request."""
        return self._execute("audit", settings)

    @contextmanager
    def federation(
        self,
        *,
        clients: Iterable[object] = (),
        classes: Iterable[object] = (),
        samples: Samples = None,
        subject_ids: SubjectIds = (),
    ) -> Iterator[Federation]:
        """Yield the federation under a request, for a strategy. Nothing is checked or recorded."""
        invocation = self._build_invocation(
            "compare", {"request": build_request_settings(clients, classes, samples, subject_ids)}
        )
        with open_context(invocation, EXPERIMENT_OPTIONS) as context:
            federation = prepare_federation(context, [])
            if not invocation.config.request.is_empty:
                federation = resolve_request(context, federation, [])
            start_engine(federation)
            yield federation

    def _build_invocation(self, command: str, *layers: dict[str, Any]) -> Invocation:
        """Return `command` with this run's settings, overridden by each of `layers` in turn."""
        config, explicit_keys = load_config([*self.settings, *layers])
        return Invocation(command, config, explicit_keys, self.progress, self.supplied)

    def _execute(self, command: str, *layers: dict[str, Any], **supplied: Any) -> Result:
        invocation = self._build_invocation(command, *layers)
        invocation = replace(invocation, supplied=replace(self.supplied, **supplied))
        return Result(execute_command(invocation), self.dir / REPORT)
