"""The commands `predict` and `export`. They read the run without its lock, and query no client."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from fedunlearn.core import atomic
from fedunlearn.core.config.schema import Config, DataConfig
from fedunlearn.core.errors import InputError, format_list
from fedunlearn.core.results import Results
from fedunlearn.storage.request_queue import RequestQueue
from fedunlearn.storage.run_directory import MODEL, RESULT_FILES, Manifest, RunDirectory
from fedunlearn.storage.signing_keys import validate_key_setting

if TYPE_CHECKING:
    from torch import nn

PREDICTION_SUFFIXES = (".csv", ".parquet", ".npz")
# The `data` settings in which the input of `predict` may differ from the training data.
FILE_SETTINGS = ("id", "client", "encoding", "date_format", "image_range")
ONNX_PACKAGES = ("onnx", "onnxruntime", "onnxscript")


def run_predict(config: Config, explicit_keys: frozenset[str]) -> Results:
    """Write the predictions for the rows in `config.input` to `config.output`."""
    directory = RunDirectory.from_setting(config.dir, "predict")
    if not config.input:
        raise InputError(
            "The setting input is required: fedunlearn predict dir=RUN input=FILE output=FILE",
            code="input-required",
        )
    source = Path(config.input).expanduser()
    output = _resolve_output(config.output, "predict", PREDICTION_SUFFIXES)
    data = resolve_data_settings(directory.read_manifest(), config, explicit_keys)
    _protect_files(output, source, data, directory)

    from fedunlearn.serving.prediction_files import render_predictions
    from fedunlearn.serving.served_model import ServedModel

    served = ServedModel.load(directory)
    content, keys = render_predictions(served, source, data, output.suffix.lower())
    atomic.write_file(output, content)
    notes = _note_pending_requests(directory)
    if counts := [f"{count} in '{name}'" for name, count in served.unknown_counts.items()]:
        notes.append(f"Unknown categories were treated as missing: {format_list(counts)}.")
    if set(keys) <= {data.client}:
        notes.append(f"The input has no '{data.id or 'id'}', so only their order identifies rows.")
    headline = f"Wrote the predictions for {len(keys)} rows to {output}."
    return Results(command="predict", headline=headline, notes=notes)


def run_export(
    config: Config, explicit_keys: frozenset[str], given_model: nn.Module | None = None
) -> Results:
    """Write the current model to the ONNX file `config.output`, and sign a record of it."""
    directory = RunDirectory.from_setting(config.dir, "export")
    output = _resolve_output(config.output, "export", (".onnx",))
    if missing := [name for name in ONNX_PACKAGES if find_spec(name) is None]:
        raise InputError(
            f"export needs {format_list(missing)}. Run: pip install 'fedunlearn[onnx]'",
            code="missing-dependency",
        )
    directory.verify()
    if config.signing_key:
        validate_key_setting(config.signing_key, directory.path)

    from fedunlearn.reporting.receipt_issuer import sign_export
    from fedunlearn.serving.onnx_export import export_onnx
    from fedunlearn.serving.served_model import ServedModel

    served = ServedModel.load(directory, given_model)
    atomic.write_file(output, export_onnx(served))
    model_hash = served.manifest.hashes[MODEL]
    record_path = sign_export(directory, output, model_hash, key_path=config.signing_key)
    return Results(
        command="export",
        headline=f"Exported the model to {output}, with the signed record {record_path.name}."
        " A later request does not change this file, so export again after each.",
        notes=_note_pending_requests(directory),
    )


def resolve_data_settings(
    manifest: Manifest, config: Config, explicit_keys: frozenset[str]
) -> DataConfig:
    """Return the run's `data` settings, with those of `FILE_SETTINGS` that `config` sets."""
    overrides = {
        key: getattr(config.data, key) for key in FILE_SETTINGS if f"data.{key}" in explicit_keys
    }
    return DataConfig(**manifest.config["data"] | overrides)


def _resolve_output(setting: str | None, command: str, suffixes: tuple[str, ...]) -> Path:
    """Return the path in the setting `output`, which must have one of `suffixes`."""
    path = Path(setting or "").expanduser()
    if path.suffix.lower() not in suffixes or path.is_dir():
        choices = " or ".join(f"output=FILE{suffix}" for suffix in suffixes)
        raise InputError(f"{command} needs {choices}.", code="invalid-output")
    return path


def _protect_files(output: Path, source: Path, data: DataConfig, directory: RunDirectory) -> None:
    """Reject an `output` that would replace data, or be read as data from then on."""
    protected = [(source, "the input"), *((directory.path / n, "the run") for n in RESULT_FILES)]
    protected += [(Path(path), "the training data") for path in (data.path, data.test) if path]
    for path, description in protected:
        if not path.exists():
            continue
        is_same_file = output.exists() and output.samefile(path)
        if is_same_file or output.resolve().parent == path.resolve():
            raise InputError(
                f"output={output} would {'overwrite' if is_same_file else 'become'} part of"
                f" {description}. Choose another path.",
                code="output-overwrites-data",
            )


def _note_pending_requests(directory: RunDirectory) -> list[str]:
    if not RequestQueue(directory).list_pending():
        return []
    return ["The model may hold the data of waiting requests until you run forget."]
