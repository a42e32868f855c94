"""Convert a run's model to ONNX, and verify the result with ONNX Runtime."""

import inspect
import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import torch
from onnxscript import ir
from torch import Tensor, nn

from fedunlearn.core.errors import FedUnlearnError, InputError
from fedunlearn.data.sequences import SINGLE_INPUT_NAME
from fedunlearn.numerics.models import encoding, packing
from fedunlearn.numerics.models.batching import BatchTransform
from fedunlearn.numerics.models.precision import is_half_precision, upcast_model
from fedunlearn.numerics.models.validation import make_example_batch
from fedunlearn.serving.onnx_table import BATCH_AXIS, add_column_inputs
from fedunlearn.serving.prediction_files import make_names_unique
from fedunlearn.serving.served_model import ServedModel
from fedunlearn.serving.table_inputs import read_table_inputs
from fedunlearn.storage.run_directory import MODEL

OPSET_VERSION = 20  # the first with the string operators of `onnx_text`
OUTPUT_NAME, LENGTH_AXIS = "predictions", "length"
MAX_FILE_BYTES = 2**31 - 2**24  # the limit of a protobuf message, less room for the graph
TRACED_ROW_COUNT = 3
# Relative to the largest prediction. It detects a wrong graph, and allows for rounding.
TOLERANCE = 1e-3


class _Predictor(nn.Module):
    """The traced module: it takes each input as an argument, and returns the predictions."""

    def __init__(self, served: ServedModel) -> None:
        super().__init__()
        self.model, self.convert_outputs = served.module, served.convert_outputs
        self.fields = packing.get_spec_fields(served.spec)
        self.transform = BatchTransform.plain(served.module)

    def forward(self, *inputs: Tensor) -> Tensor:
        x = packing.pack_inputs(self.fields, inputs) if self.fields else inputs[0]
        return self.convert_outputs(self.model(self.transform(x)))


def export_onnx(served: ServedModel) -> bytes:
    """Return the model as an ONNX file for any batch size and sequence length.

    Half-precision tensors of `served` become float32 in place, since CPUs lack their operators.
    """
    module, spec = served.module, served.spec
    if any(map(is_half_precision, module.state_dict().values())):
        upcast_model(module)
    if (size := sum(tensor.nbytes for tensor in module.parameters())) > MAX_FILE_BYTES:
        raise InputError(
            f"The model has {size / 2**30:.1f} GiB of weights, and one ONNX file holds 2 GiB.",
            code="model-too-large",
        )
    predictor = _Predictor(served).eval()
    model = _trace_model(served, predictor)
    if spec.columns:
        model = add_column_inputs(model, spec.columns)
    model.producer_name, model.producer_version = "fedunlearn", version("fedunlearn")
    metadata = {"task": spec.task.name, "weights_sha256": served.manifest.hashes[MODEL]}
    if served.has_tabular_outputs:
        with torch.no_grad():
            column_count = predictor(*_make_inputs(served, 2).values()).shape[1]
        metadata["columns"] = json.dumps(list(map(str, served.get_prediction_names(column_count))))
    onnx.helper.set_model_props(model, metadata)
    content = model.SerializeToString()
    _verify_export(served, predictor, content)
    return content


def _trace_model(served: ServedModel, predictor: _Predictor) -> onnx.ModelProto:
    inputs = _make_inputs(served, TRACED_ROW_COUNT)
    axes = [
        {0: BATCH_AXIS} | ({1: LENGTH_AXIS} if field.sequence else {}) for field in predictor.fields
    ]
    taken_names = [*inputs, *(column.name for column in served.spec.columns or ())]
    try:
        with _silence_exporter(), _trace_len_symbolically(served.module):
            program = torch.onnx.export(
                predictor,
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=make_names_unique([*taken_names, OUTPUT_NAME])[-1:],
                dynamic_shapes=(tuple(axes or [{0: BATCH_AXIS}]),),
                opset_version=OPSET_VERSION,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise _build_export_error("PyTorch cannot convert it", error.__cause__ or error) from error
    assert program is not None
    # Stack traces would name files on this machine.
    ir.passes.common.ClearMetadataAndDocStringPass()(program.model)
    return program.model_proto


def _make_inputs(served: ServedModel, row_count: int, length_change: int = 0) -> dict[str, Tensor]:
    """Return synthetic inputs by name. The rows of a sequence with a mask differ in length."""
    spec = served.spec
    if fields := packing.get_spec_fields(spec):
        spec = replace(spec, shape=[max(4, spec.shape[0]) + length_change])
    x = make_example_batch(spec).x[torch.arange(row_count) % 2]
    if not fields:
        return {"x": x}
    inputs = packing.unpack_inputs(fields, x, torch.float32)
    if packing.MASK in inputs:
        inputs[packing.MASK][1:, -1] = 0
    return {"x": inputs[SINGLE_INPUT_NAME]} if [*inputs] == [SINGLE_INPUT_NAME] else inputs


def _verify_export(served: ServedModel, predictor: _Predictor, content: bytes) -> None:
    """Compare ONNX Runtime with PyTorch, at other batch sizes and lengths than the traced ones."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors are raised too
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        for row_count, length_change in ((1, 0), (TRACED_ROW_COUNT + 2, -1)):
            if served.spec.columns:
                onnx_inputs, inputs = _make_table_inputs(served, row_count)
            else:
                tensors = _make_inputs(served, row_count, length_change)
                onnx_inputs, inputs = (
                    {k: v.numpy() for k, v in tensors.items()},
                    [*tensors.values()],
                )
            with torch.no_grad():
                expected = predictor(*inputs).numpy()
            (actual,) = session.run(None, onnx_inputs)
            tolerance = TOLERANCE * np.abs(expected).max()
            np.testing.assert_allclose(actual, expected, 0, tolerance, verbose=False)
    except Exception as error:  # ONNX Runtime's errors have no common base class
        raise _build_export_error("ONNX Runtime does not reproduce it", error) from error


def _make_table_inputs(
    served: ServedModel, row_count: int
) -> tuple[dict[str, np.ndarray], Sequence[Tensor]]:
    """Return synthetic raw columns around the table's means, and the same as the model's input."""
    columns, generator = served.spec.columns or [], np.random.default_rng(0)
    statistics = (
        served.module.get_buffer(name).tolist() for name in (encoding.MEAN, encoding.SCALE)
    )
    moments, onnx_inputs = zip(*statistics, strict=True), {}
    for column in columns:
        if column.is_numeric:
            mean, scale = next(moments)
            onnx_inputs[column.name] = generator.normal(mean, scale, row_count).astype(np.float32)
        if column.is_date:
            onnx_inputs[column.name] = (
                onnx_inputs[column.name].astype(int).astype("datetime64[D]").astype(str)
            )
        elif column.category_count:
            onnx_inputs[column.name] = np.arange(row_count).astype(str)
    x, _ = read_table_inputs(pd.DataFrame(onnx_inputs), columns, served.data_config)
    return onnx_inputs, [torch.from_numpy(x)]


def _build_export_error(reason: str, cause: BaseException) -> FedUnlearnError:
    detail = " ".join(str(cause).split())[:400]
    return FedUnlearnError(
        f"The model cannot be exported, because {reason}. Nothing was written. Serve it with"
        f" predict, or fedunlearn.load_model. Cause: {type(cause).__name__}: {detail}",
        code="export-failed",
    )


@contextmanager
def _trace_len_symbolically(model: nn.Module) -> Iterator[None]:
    """Shadow `len` in the source modules of `model`, where `len(x)` would fix the batch size."""

    def get_length(value: Any) -> int:
        return value.shape[0] if isinstance(value, Tensor) else len(value)

    with ExitStack() as stack:
        for module in model.modules():
            namespace = getattr(inspect.unwrap(type(module).forward), "__globals__", {})
            if "len" not in namespace and not type(module).__module__.startswith("torch."):
                namespace["len"] = get_length
                stack.callback(namespace.pop, "len")
        yield


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """Suppress the exporter's warnings and logs, which concern PyTorch's internals."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
