"""The Gauss-Newton diagonal of one chunk of samples."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn

from fedunlearn.numerics.curvature import per_sample
from fedunlearn.numerics.curvature.rules import Layout, build_embedding_terms
from fedunlearn.numerics.curvature.tape import Call, Tape
from fedunlearn.numerics.curvature.terms import Squares, Term, create_squares
from fedunlearn.numerics.models.batching import BatchTransform
from fedunlearn.numerics.models.weights import Weights, get_trainable_parameters
from fedunlearn.numerics.tasks.base import Task, flatten_rows
from fedunlearn.numerics.tasks.classification import CROSS_ENTROPY

CPU_CACHE_BYTES = 3 * 2**20  # the largest activation of a chunk should be about this
MIN_CHUNK_SIZE, MAX_CHUNK_SIZE = 64, 2048  # the minimum applies only to the cache limit

# Takes a parameter's name, terms and column count. Returns None if it cannot sum those terms.
Accumulator = Callable[[str, Sequence[Term], int], Squares | None]


class GaussNewton:
    """Sums `diag(Σ_i J_iᵀ H_i J_i)` for one model in eval mode and one input shape."""

    def __init__(
        self, model: nn.Module, example: Tensor, memory: int, task: Task = CROSS_ENTROPY
    ) -> None:
        self.model, self.memory, self.task = model, memory, task
        self.parameters = get_trainable_parameters(model)
        self.transform = BatchTransform.for_model(model, example)
        self.sum_per_sample_squares = per_sample.sum_squares_with_vmap
        self.shared_lookups: set[int] = set()
        pair = self.transform(example[[0, -1]])
        tape, logits = self._record_forward_pass(pair)
        self.layouts = _find_sample_axes(tape, logits)
        tape, logits = self._expand_shared_lookups(tape, logits, pair)
        used_calls, without_rule = tape.trace_graph(logits)
        self.rank = task.get_hessian_rank(logits)
        self.vocabulary_size = logits.shape[-1] if task.has_token_targets else 0
        reached = {
            name for call_index in used_calls for name in tape.calls[call_index].parameters.values()
        }
        self.unused_parameters = [
            name for name in self.parameters if name not in reached | without_rule
        ]
        sizes = [call.shape.numel() * logits.element_size() // 2 for call in tape.calls]
        sizes.append(logits[0].nbytes)
        # Covers layer outputs, activations, their gradients, and unfolded inputs.
        self.row_bytes = 16 * (sum(sizes) + example[0].nbytes)
        self.chunk_size = max(1, min(memory // self.row_bytes, MAX_CHUNK_SIZE))
        if self.transform.device.type == "cpu":
            fits_cache = CPU_CACHE_BYTES // max([*sizes, example[0].nbytes])
            self.chunk_size = min(self.chunk_size, max(MIN_CHUNK_SIZE, fits_cache))

    def _record_forward_pass(self, x: Tensor) -> tuple[Tape, Tensor]:
        with Tape(self.parameters, len(x), self.shared_lookups) as tape:
            logits = self.model(x)
        return tape, logits

    def _expand_shared_lookups(
        self, tape: Tape, logits: Tensor, pair: Tensor
    ) -> tuple[Tape, Tensor]:
        """Give each sample a separate copy of the shared lookups, if the outputs stay the same."""
        lookups = (
            call_index
            for call_index, call in enumerate(tape.calls)
            if call.rule is build_embedding_terms
        )
        self.shared_lookups = set(lookups) - self.layouts.keys()
        if self.shared_lookups:
            with suppress(RuntimeError, ValueError, IndexError):
                expanded_tape, expanded_logits = self._record_forward_pass(pair)
                if expanded_logits.shape == logits.shape and torch.allclose(
                    expanded_logits, logits, atol=1e-5
                ):
                    self.layouts = _find_sample_axes(expanded_tape, expanded_logits)
                    return expanded_tape, expanded_logits
        self.shared_lookups = set()
        return tape, logits

    def add_chunk(
        self,
        totals: Weights,
        x: Tensor,
        y: Tensor,
        weights: Tensor,
        column_count: int,
        generator: torch.Generator,
        accumulator: Accumulator | None = None,
        temperature: float = 1.0,
    ) -> None:
        """Add the samples' diagonals, each multiplied by its weight, to `totals`.

        `weights` has the shape (samples,). `column_count` is the number of backward passes, and the
        result is exact from `self.rank` on. An `accumulator` can sum another statistic for the
        parameters that have a rule.
        """
        accumulator = accumulator or (
            lambda name, terms, width: create_squares(terms, totals[name], width)
        )
        x = self.transform(x)
        tape, logits = self._record_forward_pass(x)
        column_count = min(column_count, self.rank)
        sums, without_rule = self._assign_accumulators(tape, logits, accumulator, column_count)
        call_indices = sorted({call_index for _, calls in sums for call_index in calls})
        scale = weights.to(logits.device).sqrt().view(-1, *[1] * (logits.ndim - 1))
        softened = logits.detach() / temperature if self.task.has_logits else logits.detach()
        fallback_columns = []
        for column in self.task.sample_hessian_columns(
            softened, y.to(logits.device), column_count, generator
        ):
            column = (column * scale).to(logits.dtype)
            gradients = tape.compute_output_gradients(logits, column, call_indices)
            with torch.no_grad():
                for squares, calls in sums:
                    squares.add([gradients[call_index] for call_index in calls])
            del gradients
            if without_rule:
                fallback_columns.append(flatten_rows(column))
        with torch.no_grad():
            for squares, _ in sums:
                squares.finish()
        del tape, logits, sums
        if without_rule:
            self._add_per_sample_squares(totals, without_rule, x, fallback_columns)

    @torch.no_grad()
    def _assign_accumulators(
        self, tape: Tape, logits: Tensor, accumulator: Accumulator, column_count: int
    ) -> tuple[list[tuple[Squares, list[int]]], list[str]]:
        """Return each accumulator with its call indices, and the parameters without a rule.

        A parameter has a rule only if all of its uses do.
        """
        used_calls, without_rule = tape.trace_graph(logits)
        uses: dict[str, dict[int, Term]] = defaultdict(dict)
        for call_index in used_calls:
            call = tape.calls[call_index]
            layout = self._get_layout(call_index, call, len(logits))
            terms = call.build_terms(layout) if layout else {}
            for role, name in call.parameters.items():
                if role in terms:
                    uses[name][call_index] = terms[role]
                else:
                    without_rule.add(name)
        sums = []
        for name, terms_by_call in uses.items():
            if name not in without_rule and (
                squares := accumulator(name, [*terms_by_call.values()], column_count)
            ):
                sums.append((squares, list(terms_by_call)))
            else:
                without_rule.add(name)
        return sums, sorted(without_rule)

    def _get_layout(self, call_index: int, call: Call, sample_count: int) -> Layout | None:
        """Return the call's layout, or None if the call differs from that traced in `__init__`."""
        if call_index not in self.layouts:
            return None
        axis, shape, parameters = self.layouts[call_index]
        expected = (*shape[:axis], shape[axis] // 2 * sample_count, *shape[axis + 1 :])
        is_same_call = call.shape == expected and call.parameters == parameters
        return Layout(sample_count, axis) if is_same_call else None

    def _add_per_sample_squares(
        self, totals: Weights, names: list[str], x: Tensor, vectors: list[Tensor]
    ) -> None:
        """Add the squares of the parameters that no rule covers, from per-sample gradients."""
        gradient_bytes = sum(self.parameters[name].nbytes for name in names)
        chunk_size = max(1, self.memory // (self.row_bytes + 4 * gradient_bytes))
        for start in range(0, len(x), chunk_size):
            chunk = slice(start, start + chunk_size)
            arguments = (self.model, names, x[chunk], [vector[chunk] for vector in vectors])
            try:
                squares = self.sum_per_sample_squares(*arguments)
            except RuntimeError:
                self.sum_per_sample_squares = per_sample.sum_squares_in_loop
                squares = self.sum_per_sample_squares(*arguments)
            for name, values in squares.items():
                totals[name] += values


def _find_sample_axes(
    tape: Tape, logits: Tensor
) -> dict[int, tuple[int, torch.Size, dict[str, str]]]:
    """Find each call's sample axis: the output axis whose halves belong to the two samples.

    `tape` is of a batch of two. The result maps a call's index to its axis, output shape and
    parameters. The axis is not always 0: time may come first, and a position table has none.
    """
    gradients, used_calls = [], tape.trace_graph(logits)[0]
    for sample in range(2):
        column = torch.zeros_like(logits)
        column[sample] = torch.linspace(1, 2, logits[0].numel()).square().view(logits.shape[1:])
        gradients.append(tape.compute_output_gradients(logits, column, used_calls))
    layouts = {}
    for call_index in used_calls:
        call, first, second = (
            tape.calls[call_index],
            gradients[0][call_index],
            gradients[1][call_index],
        )
        for axis, size in enumerate(call.shape):
            if size % 2 or not (first.any() or second.any()):
                continue
            if not (first.chunk(2, axis)[1].any() or second.chunk(2, axis)[0].any()):
                layouts[call_index] = (axis, call.shape, call.parameters)
                break
    return layouts
