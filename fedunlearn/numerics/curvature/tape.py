"""Recording the calls that have a rule, and finding the parameters that are used without one."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import isfunction, signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode

from fedunlearn.numerics.curvature.attention import run_attention
from fedunlearn.numerics.curvature.rules import RULES, Layout, Terms

# PyTorch's Python functions forward all their arguments. Its C++ functions have no signature to
# inspect, so their rules declare the same parameters, after `layout`.
_ARGUMENTS = {
    f: list(signature(f).parameters) if isfunction(f) else list(signature(rule).parameters)[1:]
    for f, rule in RULES.items()
}


@dataclass(frozen=True)
class Call:
    """One recorded call of a function that has a rule."""

    rule: Callable[..., Terms]
    arguments: dict[str, Any]
    parameters: dict[str, str]  # from "weight" or "bias" to the parameter's name
    input_version: int
    output: GradientEdge
    shape: torch.Size
    upstream: list[Any]  # the autograd nodes of its other arguments

    def build_terms(self, layout: Layout) -> Terms:
        """Return the call's per-sample gradient terms, by parameter role."""
        if self.arguments["input"]._version != self.input_version:
            return {}  # the input has been overwritten in place since the call
        return self.rule(layout, **self.arguments)


class Tape(TorchFunctionMode):
    """Records a forward pass's calls that have a rule. It leaves no hooks on the model."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        sample_count: int = 0,
        shared_lookups: Collection[int] = (),
    ) -> None:
        """Create an empty tape for `parameters`.

        `shared_lookups` are the call indices of lookups common to all samples, such as position
        embeddings. They are expanded to `sample_count` copies, so that each sample has a separate
        gradient.
        """
        super().__init__()
        self.names = {id(tensor): name for name, tensor in parameters.items()}
        self.sample_count, self.shared_lookups = sample_count, shared_lookups
        self.calls: list[Call] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is F.multi_head_attention_forward:
            return run_attention(partial(self.__torch_function__, F.linear, ()), *args, **kwargs)
        if (
            func is F.embedding
            and len(self.calls) in self.shared_lookups
            and id(args[1]) in self.names
        ):
            args = (args[0].expand(self.sample_count, args[0].shape[-1]), *args[1:])
        output = func(*args, **(kwargs or {}))
        if func not in RULES or not output.requires_grad:
            return output
        arguments = dict(zip(_ARGUMENTS[func], args, strict=False)) | (kwargs or {})
        if arguments.keys() & {"mat1", "mat2"}:  # by keyword, `addmm` calls its bias the input
            return output
        parameters = {
            role: self.names[id(arguments[role])]
            for role in ("weight", "bias")
            if id(arguments.get(role)) in self.names
        }
        if not parameters:
            return output
        if output._base is not None:
            output = output.clone()  # an in-place change to a view would detach it from the graph
        upstream = [
            get_gradient_edge(value).node
            for role, value in arguments.items()
            if role not in parameters and isinstance(value, Tensor) and value.requires_grad
        ]
        version, edge = arguments["input"]._version, get_gradient_edge(output)
        call = Call(RULES[func], arguments, parameters, version, edge, output.shape, upstream)
        self.calls.append(call)
        return output

    def trace_graph(self, logits: Tensor) -> tuple[list[int], set[str]]:
        """Return the indices of the calls that reach `logits`, and the parameters with no rule."""
        call_indices = {call.output.node: call_index for call_index, call in enumerate(self.calls)}
        used_calls, without_rule, visited = [], set(), set()
        stack: list[Any] = [logits.grad_fn]
        while stack:
            node = stack.pop()
            if node is None or node in visited:
                continue
            visited.add(node)
            if node in call_indices:
                used_calls.append(call_indices[node])
                stack += self.calls[call_indices[node]].upstream
            elif id(getattr(node, "variable", None)) in self.names:
                without_rule.add(self.names[id(node.variable)])
            else:
                stack += [parent for parent, _ in node.next_functions]
        return sorted(used_calls), without_rule

    def compute_output_gradients(
        self, logits: Tensor, column: Tensor, calls: Sequence[int]
    ) -> dict[int, Tensor]:
        """Return the gradient of `Σ logits * column` for the output of each of `calls`.

        `column` has the shape of `logits`. No parameter gradient is computed.
        """
        if not calls:
            return {}
        edges = [self.calls[call_index].output for call_index in calls]
        # Differentiate a scalar, because passing `grad_outputs` makes autograd import SymPy.
        gradients = torch.autograd.grad((logits * column).sum(), edges, retain_graph=True)
        return dict(zip(calls, gradients, strict=True))
