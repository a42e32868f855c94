"""Splitting a model into a frozen backbone and the trainable head that takes its features."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.modules.dropout import _DropoutNd

from fedunlearn.numerics.models import adapter, encoding
from fedunlearn.numerics.models.batching import use_eval_mode
from fedunlearn.numerics.models.norms import find_updating_norms
from fedunlearn.numerics.models.weights import get_trainable_parameters

MIN_BACKBONE_FRACTION = (
    0.1  # of all weight matrix entries; caching a smaller backbone saves too little
)
Stage = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class ModelSplit:
    """`backbone` needs the model in eval mode. `head` shares the model's tensors and layers."""

    backbone: Stage
    head: nn.Module
    feature_count: int  # per sample


@torch.no_grad()
def split_frozen_backbone(model: nn.Module, example: Tensor) -> ModelSplit | None:
    """Split `model`, or return None if no split reproduces its output for the batch `example`."""
    if hasattr(model, encoding.MEAN) or not _count_matrix_entries(model, frozen_only=True):
        return None
    with use_eval_mode(model), torch.random.fork_rng(devices=[]):
        expected = model(example)
        for split_model in (_split_by_tracing, _split_before_linear_head):
            with suppress(Exception):  # tracing runs the user's code, which may raise anything
                backbone, forward = split_model(model, example)
                head = _copy_with_forward(model, forward)
                features = backbone(example)
                if len(features) == len(example) and torch.allclose(
                    head(features), expected, rtol=1e-3, atol=1e-5
                ):
                    return ModelSplit(backbone, head, features[0].numel())
    return None


def find_linear_head(model: nn.Module) -> nn.Linear | None:
    """Return the linear layer that contains all trainable parameters, or None."""
    trainable_ids = set(map(id, get_trainable_parameters(model).values()))
    layers = (module for module in model.modules() if isinstance(module, nn.Linear))
    return next(
        (layer for layer in layers if trainable_ids <= set(map(id, layer.parameters()))), None
    )


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        """Return False only for a partly frozen module, which must be traced into."""
        is_uniform = len({tensor.requires_grad for tensor in module.parameters()}) < 2
        return is_uniform or super().is_leaf_module(module, name)


def _split_by_tracing(model: nn.Module, example: Tensor) -> tuple[Stage, Callable[..., Any]]:
    """Return the backbone and the head's forward function, from a `torch.fx` trace.

    Training and eval mode are traced separately, because tracing treats `self.training` as a
    constant. Raises `ValueError` if the model cannot be split this way.
    """
    if adapter.get_input_fields(model):
        raise ValueError("The inputs are unpacked by a hook, which tracing does not record.")
    backbones, heads = {}, {}
    for training in (True, False):
        graph = _Tracer().trace(model.train(training))
        frozen_nodes = _find_frozen_nodes(model, graph)
        called_modules = [
            model.get_submodule(str(node.target))
            for node in frozen_nodes
            if node.op == "call_module"
        ]
        if sum(
            map(_count_matrix_entries, called_modules)
        ) < MIN_BACKBONE_FRACTION * _count_matrix_entries(model):
            raise ValueError(
                f"The backbone has less than {MIN_BACKBONE_FRACTION:.0%} of the weights."
            )
        boundary_nodes = [
            node
            for node in frozen_nodes
            if node.op != "get_attr" and node.users.keys() - set(frozen_nodes)
        ]
        head_nodes = [
            node for node in graph.nodes if node not in frozen_nodes or node.op == "get_attr"
        ]
        backbones[training] = _compile_subgraph(model, [], frozen_nodes, boundary_nodes)
        heads[training] = _compile_subgraph(model, boundary_nodes, head_nodes, None)
        for module in called_modules:
            module.train(training and not _count_matrix_entries(module))
        values = backbones[training](model, example)
        if training:
            training_values = [value.clone() for value in values]
    if not all(torch.equal(*pair) for pair in zip(values, training_values, strict=True)):
        raise ValueError("The backbone's output is random in training mode.")
    shapes = [value.shape[1:] for value in values]
    if not all(value.is_floating_point() and len(value) == len(example) for value in values):
        raise ValueError("The head needs values other than per-sample float features.")

    def compute_features(x: Tensor) -> Tensor:
        return torch.cat([part.reshape(len(x), -1) for part in backbones[False](model, x)], 1)

    def run_head(view: nn.Module, features: Tensor) -> Any:
        parts = features.split([shape.numel() for shape in shapes], 1)
        # Copy the features, because a layer may modify its input in place.
        head_inputs = (
            part.reshape(-1, *shape).clone() for part, shape in zip(parts, shapes, strict=True)
        )
        return heads[view.training](view, *head_inputs)

    return compute_features, run_head


def _find_frozen_nodes(model: nn.Module, graph: fx.Graph) -> list[fx.Node]:
    """Return the nodes whose value for a sample is the same in every round."""
    updating_norms = set(find_updating_norms(model))
    parameters = get_trainable_parameters(model)
    frozen_nodes: list[fx.Node] = []
    for node in graph.nodes:
        match node.op:
            case "call_function":
                is_variable = "dropout" in str(node.target)
            case "get_attr":
                is_variable = node.target in parameters
            case "call_module":
                module = model.get_submodule(node.target)
                submodules = set(module.modules())
                is_trained = bool(get_trainable_parameters(module) or submodules & updating_norms)
                has_dropout = any(isinstance(submodule, _DropoutNd) for submodule in submodules)
                is_variable = is_trained or (has_dropout and not _count_matrix_entries(module))
            case _:
                is_variable = node.op == "output"
        if not is_variable and set(node.all_input_nodes) <= set(frozen_nodes):
            frozen_nodes.append(node)
    return frozen_nodes


def _compile_subgraph(
    model: nn.Module,
    inputs: Sequence[fx.Node],
    nodes: Sequence[fx.Node],
    outputs: Sequence[fx.Node] | None,
) -> Callable[..., Any]:
    """Compile `nodes` to a function of a module like `model` and the values of `inputs`."""
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"features_{index}") for index, node in enumerate(inputs)}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    if outputs is not None:
        graph.output([copies[node] for node in outputs])
    return type(fx.GraphModule(model, graph)).forward


def _split_before_linear_head(
    model: nn.Module, example: Tensor
) -> tuple[Stage, Callable[..., Any]]:
    """Split before the last layer, for an untraceable model that trains only that layer."""
    if (head := find_linear_head(model)) is None or find_updating_norms(model):
        raise ValueError("Training changes more than one linear layer.")
    dropout_calls: list[tuple[nn.Module, Tensor]] = []
    hooks = [
        module.register_forward_hook(lambda layer, _, output: dropout_calls.append((layer, output)))
        for module in model.modules()
        if isinstance(module, _DropoutNd)
    ]

    def compute_features(x: Tensor) -> Tensor:
        head_inputs: list[Tensor] = []
        with head.register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0])):
            model(x)
        (features,) = head_inputs
        return features

    try:
        features = compute_features(example)
    finally:
        for hook in hooks:
            hook.remove()
    if features.ndim != 2:
        raise ValueError("The head takes more than one feature vector per sample.")
    dropout_layers = [module for module, output in dropout_calls[-1:] if output is features]
    return compute_features, lambda _, x: head(nn.Sequential(*dropout_layers)(x))


def _copy_with_forward(model: nn.Module, forward: Callable[..., Any]) -> nn.Module:
    """Return a shallow copy of `model` that shares its tensors and runs `forward`."""
    view = copy.copy(model)
    attributes = vars(view)
    attributes |= {"_forward_pre_hooks": OrderedDict(), "forward": partial(forward, view)}
    if model_adapter := adapter.get_adapter(model):
        attributes[adapter.ATTRIBUTE] = replace(model_adapter, fields=())
    return view


def _count_matrix_entries(module: nn.Module, frozen_only: bool = False) -> int:
    """Count weight matrix entries as a proxy for compute cost. Embedding lookups count as free."""
    return sum(
        parameter.numel()
        for submodule in module.modules()
        if not isinstance(submodule, nn.Embedding)
        for parameter in submodule.parameters(recurse=False)
        if parameter.ndim > 1 and not (frozen_only and parameter.requires_grad)
    )
