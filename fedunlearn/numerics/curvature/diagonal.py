"""The Hessian diagonal of a task's loss, summed over samples."""

import warnings
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedunlearn.core.errors import InputError, build_unknown_name_error, format_list
from fedunlearn.numerics.curvature.ggn import GaussNewton
from fedunlearn.numerics.curvature.sampling import allocate_backward_passes, compute_importance
from fedunlearn.numerics.curvature.terms import concatenate_tensors
from fedunlearn.numerics.generators import create_generator
from fedunlearn.numerics.models.batching import BatchTransform, select_rows, use_eval_mode_with_grad
from fedunlearn.numerics.models.weights import Weights, copy_model, get_trainable_parameters
from fedunlearn.numerics.tasks.base import Task
from fedunlearn.numerics.tasks.classification import CROSS_ENTROPY

# Mean number of backward passes per sample. The first estimator is the default.
DEFAULT_EFFORT = {"importance": 0.1, "probe": 1.0, "exact": float("inf"), "hutchinson": 8.0}
MIN_PASS_COUNT = 128  # below this, sampling saves little and costs accuracy
MAX_BLOCK_SIZE = 4096  # samples that share one importance sampling budget
CHUNKS_BETWEEN_FLUSHES = 32

Batches = Iterable[Sequence[Tensor]]


def compute_hessian_diagonal(
    model: nn.Module,
    batches: Batches,
    estimator: str = "importance",
    *,
    effort: float | None = None,
    min_samples: int = 1,
    seed: int = 0,
    memory: int = 2**30,
    task: Task = CROSS_ENTROPY,
) -> Weights:
    """Return the diagonal of `Σ_i ∇² loss(model(x_i), y_i)` in eval mode.

    The result has one tensor for each trainable parameter, with that parameter's shape.

    `exact`, `probe` and `importance` give the Gauss-Newton part, `Σ_i J_iᵀ H_i J_i`, where `H_i` is
    the loss's Hessian in the outputs. That is the whole diagonal for ReLU networks; the last two
    are unbiased estimates of it. `hutchinson` estimates the true diagonal, which can be negative.
    """
    if estimator not in DEFAULT_EFFORT:
        raise build_unknown_name_error("estimator", estimator, DEFAULT_EFFORT)
    if effort is None or estimator == "exact":
        effort = DEFAULT_EFFORT[estimator]
    if not effort > 0:
        raise InputError(f"effort={effort} must be above 0.", code="invalid-effort")
    if any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in model.parameters()):
        model = copy_model(model).float()  # squares of small gradients would vanish
    with torch.inference_mode(False), use_eval_mode_with_grad(model):
        totals = _Totals(get_trainable_parameters(model))
        generator = create_generator(seed, "curvature")
        gauss_newtons: dict[torch.Size, GaussNewton] = {}
        for x, y in _iterate_blocks(batches, memory // 4):
            if x.shape[1:] not in gauss_newtons:
                gauss_newtons[x.shape[1:]] = _create_gauss_newton(model, x, memory, task)
            gauss_newton = gauss_newtons[x.shape[1:]]
            if estimator == "importance":
                pass_budget = max(effort * len(x), MIN_PASS_COUNT)
                allocations = list(
                    allocate_backward_passes(
                        compute_importance(gauss_newton, x, y), pass_budget, min_samples, generator
                    )
                )
            else:
                column_limit = (
                    effort if estimator == "hutchinson" else min(effort, gauss_newton.rank)
                )
                allocations = [
                    (torch.arange(len(x)), torch.ones(len(x)), max(1, round(column_limit)))
                ]
            for sample_indices, weights, column_count in allocations:
                chunks = zip(
                    sample_indices.split(gauss_newton.chunk_size),
                    weights.split(gauss_newton.chunk_size),
                    strict=True,
                )
                for chunk, chunk_weights in chunks:
                    if estimator == "hutchinson":
                        _add_hutchinson(
                            gauss_newton,
                            totals.start_chunk(),
                            x[chunk],
                            y[chunk],
                            column_count,
                            generator,
                        )
                    else:
                        gauss_newton.add_chunk(
                            totals.start_chunk(),
                            select_rows(x, chunk),
                            select_rows(y, chunk),
                            chunk_weights,
                            column_count,
                            generator,
                        )
        return totals.compute_total()


def _create_gauss_newton(model: nn.Module, x: Tensor, memory: int, task: Task) -> GaussNewton:
    _require_support(model, x, task)
    gauss_newton = GaussNewton(model, x, memory, task)
    if unused := gauss_newton.unused_parameters:
        warnings.warn(
            f"The logits do not depend on {format_list(unused)} in eval mode: the diagonal is 0.",
            stacklevel=3,
        )
    return gauss_newton


def _iterate_blocks(batches: Batches, max_bytes: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the batches, concatenated or split into blocks of an efficient size."""
    x_parts: list[Tensor] = []
    y_parts: list[Tensor] = []
    sample_count = 0
    for x, y, *_ in batches:
        if not len(x):
            continue
        block_size = max(1, min(MAX_BLOCK_SIZE, max_bytes // x[0].nbytes))
        for x_part, y_part in zip(x.detach().split(block_size), y.split(block_size), strict=True):
            if x_parts and (
                sample_count + len(x_part) > block_size
                or (x_part.shape[1:], y_part.shape[1:])
                != (x_parts[0].shape[1:], y_parts[0].shape[1:])
            ):
                yield concatenate_tensors(x_parts, 0), concatenate_tensors(y_parts, 0)
                x_parts, y_parts, sample_count = [], [], 0
            x_parts.append(x_part)
            y_parts.append(y_part)
            sample_count += len(x_part)
    if x_parts:
        yield concatenate_tensors(x_parts, 0), concatenate_tensors(y_parts, 0)


class _Totals:
    """Sums recent chunks in the model's dtype, and flushes them to a float64 total.

    In float32 alone, small terms would be lost when added to a large total.
    """

    def __init__(self, parameters: Weights) -> None:
        self.recent = {name: tensor.new_zeros(tensor.shape) for name, tensor in parameters.items()}
        self.flushed: Weights = {}
        self.chunk_count = 0

    def start_chunk(self) -> Weights:
        """Return the tensors to which the next chunk is to be added."""
        self.chunk_count += 1
        if self.chunk_count % CHUNKS_BETWEEN_FLUSHES == 0:
            for name, recent in self.recent.items():
                self.flushed[name] = recent.double() + self.flushed.get(name, 0)
                recent.zero_()
        return self.recent

    def compute_total(self) -> Weights:
        """Return the sum of all chunks, in the model's dtype."""
        for name, flushed in self.flushed.items():
            self.recent[name].copy_(flushed.add_(self.recent[name]))
        return self.recent


def _add_hutchinson(
    gauss_newton: GaussNewton,
    totals: Weights,
    x: Tensor,
    y: Tensor,
    probe_count: int,
    generator: torch.Generator,
) -> None:
    """Add Hutchinson's estimate of the true diagonal: the mean of `v * Hv` over random signs."""
    tensors = list(gauss_newton.parameters.values())
    # Fused kernels have no second derivative.
    with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
        logits = gauss_newton.model(gauss_newton.transform(x))
    loss = gauss_newton.task.compute_losses(logits, y.to(logits.device)).sum()
    gradients = torch.autograd.grad(loss, tensors, create_graph=True, materialize_grads=True)
    for _ in range(probe_count):
        signs = [(torch.randint(2, t.shape, generator=generator) * 2 - 1).to(t) for t in tensors]
        directional_derivative = torch.stack(
            [(g * v).sum() for g, v in zip(gradients, signs, strict=True)]
        ).sum()
        products = torch.autograd.grad(
            directional_derivative, tensors, retain_graph=True, materialize_grads=True
        )
        for name, sign, product in zip(gauss_newton.parameters, signs, products, strict=True):
            totals[name].addcmul_(sign, product, value=1 / probe_count)


def _require_support(model: nn.Module, example: Tensor, task: Task) -> None:
    """Raise `InputError` listing all that prevents per-sample curvature in eval mode."""
    problems = [
        f"{name or 'the model'} ({type(module).__name__}) {problem}"
        for name, module in model.named_modules()
        if (problem := _find_layer_problem(module))
    ]
    if not get_trainable_parameters(model):
        problems.append("it has no trainable parameter")
    if not problems and (problem := _find_output_problem(model, example, task)):
        problems.append(problem)
    if problems:
        raise InputError(
            f"Cannot compute this model's curvature: {'; '.join(problems)}.",
            code="curvature-unsupported",
        )


def _find_layer_problem(module: nn.Module) -> str | None:
    if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_mean is None:
        return "has no running statistics, so it mixes samples even in eval mode"
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
        return "has max_norm, so it rewrites its weights when called"
    if any(tensor.is_complex() for tensor in module.parameters(recurse=False)):
        return "has complex parameters"
    return None


@torch.no_grad()
def _find_output_problem(model: nn.Module, example: Tensor, task: Task) -> str | None:
    transform = BatchTransform.plain(model)
    duplicated, mixed = model(transform(example[[0, 0]])), model(transform(example[[0, -1]]))
    if not isinstance(duplicated, Tensor) or duplicated.shape[:1] != (2,):
        return "it must return one tensor, with an entry for each sample"
    if task.is_classifier and (duplicated.ndim != 2 or duplicated.shape[1] < 2):
        return "it must return logits of shape (samples, classes), for 2 or more classes"
    if (duplicated[0] - mixed[0]).abs().max() > 1e-3 * duplicated[0].abs().max():
        return "in eval mode, its output for a sample is random or depends on the rest of the batch"
    return None
