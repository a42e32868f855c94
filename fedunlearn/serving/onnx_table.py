"""Give an exported table model one input for each raw column."""

from collections.abc import Sequence
from typing import Any

import onnx
from onnx import TensorProto, helper

from fedunlearn.core.config.schema import Column
from fedunlearn.numerics.models.encoding import get_encoded_width

BATCH_AXIS = "batch"
# No column has this prefix, since the names of columns are case-folded.
INTERNAL_PREFIX = "Model/"


def add_column_inputs(model: onnx.ModelProto, columns: Sequence[Column]) -> onnx.ModelProto:
    """Return `model` with a vector for each used column, in place of its matrix of raw rows.

    Numbers are float32, with NaN for a missing value. Categories and dates are strings.
    """
    model = onnx.compose.add_prefix(model, INTERNAL_PREFIX, rename_functions=False)
    graph, nodes = model.graph, list[onnx.NodeProto]()

    def add_node(operator: str, inputs: list[str], domain: str = "", **attributes: Any) -> str:
        output = f"Encoding/{len(nodes)}"
        nodes.append(helper.make_node(operator, inputs, [output], domain=domain, **attributes))
        return output

    used = [column for column in columns if get_encoded_width([column])]
    axis, blocks, positions = add_node("Constant", [], value_ints=[1]), [], dict[str, int]()
    for function_name in dict.fromkeys(map(_get_conversion, used)):
        names = [column.name for column in used if _get_conversion(column) == function_name]
        positions |= {name: index for index, name in enumerate(names, len(positions))}
        block = add_node("Concat", [add_node("Unsqueeze", [name, axis]) for name in names], axis=1)
        if function_name:
            block = add_node(function_name, [block], _add_function(model, function_name))
        blocks.append(block)
    # The model ignores an unused column, so any other one stands in for it.
    order = add_node("Constant", [], value_ints=[positions.get(c.name, 0) for c in columns])
    add_node("Gather", [add_node("Concat", blocks, axis=1), order], axis=1)
    nodes[-1].output[0] = graph.input.pop().name
    for column in used:
        element_type = TensorProto.STRING if _get_conversion(column) else TensorProto.FLOAT
        graph.input.append(helper.make_tensor_value_info(column.name, element_type, [BATCH_AXIS]))
    output_name = graph.output[0].name
    graph.output[0].name = output_name.removeprefix(INTERNAL_PREFIX)
    nodes += [*graph.node, helper.make_node("Identity", [output_name], [graph.output[0].name])]
    graph.CopyFrom(
        helper.make_graph(nodes, "fedunlearn", graph.input, graph.output, graph.initializer)
    )
    return model


def _get_conversion(column: Column) -> str:
    """Return the name of the function in `onnx_text` for `column`, or "" for numbers."""
    if column.is_date:
        return "compute_days"
    return "" if column.is_numeric else "compute_category_codes"


def _add_function(model: onnx.ModelProto, name: str) -> str:
    """Add the function `name` of `onnx_text` and its callees to `model`, and return its domain."""
    from fedunlearn.serving import onnx_text  # its import builds a table of all characters

    function = getattr(onnx_text, name)
    domains = {entry.domain for entry in model.opset_import}
    model.opset_import.extend(
        helper.make_opsetid(opset.domain, opset.version)
        for opset in (onnx_text.LOCAL, onnx_text.ML, onnx_text.ORT)
        if opset.domain not in domains
    )
    for proto in (function.to_function_proto(), *function.to_model_proto().functions):
        model.functions.append(proto)
        # onnxscript omits the domains that only the body of a loop uses.
        model.functions[-1].ClearField("opset_import")
        model.functions[-1].opset_import.extend(model.opset_import)
    return onnx_text.LOCAL.domain
