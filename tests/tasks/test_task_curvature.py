"""Each task's curvature against `Jᵀ H J`, from dense matrices in double precision."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.functional import hessian

from fedunlearn import hessian_diagonal
from fedunlearn.numerics.curvature import per_sample
from fedunlearn.numerics.curvature.kronecker import compute_kronecker_factors
from fedunlearn.numerics.models.architectures import unet
from fedunlearn.numerics.tasks.regression import Regression
from tests.numerics.references import assert_weights_close, compute_relative_error
from tests.tasks import synthetic

CLASS_WEIGHTS = [0.5, 4.0, 1.5]


def compute_dense_ggn(model, iterate_rows, loss):
    """Return the GGN diagonal. `iterate_rows` yields each row's output and target, unbatched."""
    parameters = {name: p for name, p in model.eval().named_parameters() if p.requires_grad}
    total = {name: torch.zeros_like(p) for name, p in parameters.items()}
    for output, target in iterate_rows():
        curvature = hessian(lambda z, t=target: loss(z, t), output.detach())
        options = {"retain_graph": True, "materialize_grads": True}
        rows = [torch.autograd.grad(z, [*parameters.values()], **options) for z in output.flatten()]
        for index, name in enumerate(parameters):
            jacobian = torch.stack([row[index].flatten() for row in rows])
            product = curvature.view(len(rows), -1) @ jacobian
            total[name] += (jacobian * product).sum(0).view_as(total[name])
    return total


def make_network(output_count):
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, output_count))


def compute_weighted_loss(z, y):
    return CLASS_WEIGHTS[y] * F.cross_entropy(z, y, label_smoothing=0.1)


def compute_binary_loss(z, y):
    return F.binary_cross_entropy_with_logits(z.flatten(), y.flatten().double())


def compute_smooth_maximum(z, y):
    """Return a loss whose Hessian in the outputs is dense."""
    return (z - y).square().logsumexp(1)


def make_float_sampler(*shape):
    return lambda: torch.randn(5, *shape).double()


def make_integer_sampler(class_count, *shape):
    return lambda: torch.randint(class_count, (5, *shape))


def make_masks_with_void():
    masks = torch.randint(3, (5, 3, 4))
    return masks.masked_fill(torch.rand(masks.shape) < 0.2, 255)


CASES = {
    "weights": (
        {"class_weights": CLASS_WEIGHTS, "label_smoothing": 0.1},
        *(
            lambda: make_network(3),
            make_float_sampler(4),
            make_integer_sampler(3),
            compute_weighted_loss,
        ),
    ),
    "one logit": (
        "classification",
        lambda: make_network(1),
        make_float_sampler(4),
        make_integer_sampler(2),
        compute_binary_loss,
    ),
    "one target": (
        "regression",
        lambda: nn.Sequential(make_network(1), nn.Flatten(0)),
        *(make_float_sampler(4), make_float_sampler(), F.mse_loss),
    ),
    "three targets": (
        "regression",
        lambda: make_network(3),
        make_float_sampler(4),
        make_float_sampler(3),
        F.mse_loss,
    ),
    "multilabel": (
        "multilabel",
        lambda: make_network(3),
        make_float_sampler(4),
        make_integer_sampler(2, 3),
        compute_binary_loss,
    ),
    "masks": (
        "segmentation",
        *(lambda: unet([1, 3, 4], 3, [2, 3]), make_float_sampler(1, 3, 4), make_masks_with_void),
        lambda z, y: F.cross_entropy(z, y, ignore_index=255),
    ),
    "one mask": (
        "segmentation",
        lambda: nn.ConvTranspose2d(2, 1, (3, 2), 2, (1, 0), 1, dilation=(1, 2)),
        *(make_float_sampler(2, 2, 2), make_integer_sampler(2, 4, 6), compute_binary_loss),
    ),
    "custom": (
        compute_smooth_maximum,
        *(
            lambda: make_network(4),
            make_float_sampler(4),
            make_float_sampler(4),
            lambda z, y: compute_smooth_maximum(z, y).sum(),
        ),
    ),
}


@pytest.fixture
def forbid_fallback(monkeypatch):
    for name in ("sum_squares_with_vmap", "sum_squares_in_loop"):
        monkeypatch.setattr(
            per_sample, name, lambda _, names, *__: pytest.fail(f"no rule: {names}")
        )


@pytest.mark.parametrize("case", CASES)
def test_exact_diagonal_matches_dense_ggn_and_estimates_are_unbiased(case, forbid_fallback):
    task, make_model, draw_inputs, draw_targets, loss = CASES[case]
    model, x, y = make_model().double(), draw_inputs(), draw_targets()
    pairs = zip(x.split(1), y.split(1), strict=True)
    expected = compute_dense_ggn(
        model, lambda: ((model(row), target) for row, target in pairs), loss
    )
    assert_weights_close(hessian_diagonal(model, [(x, y)], "exact", task=task), expected, 1e-7)
    for estimator in ("probe", "importance"):
        actual = hessian_diagonal(model, [(x, y)] * 400, estimator, effort=1, task=task)
        assert (
            compute_relative_error({name: total / 400 for name, total in actual.items()}, expected)
            < 0.15
        )


def pad_rows(rows):
    tokens = [torch.tensor(row["input_ids"]) for row in rows]
    pad = nn.utils.rnn.pad_sequence
    return {"input_ids": pad(tokens, True), "attention_mask": pad([t >= 0 for t in tokens], True)}


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.integration
def test_gpt2_diagonal_matches_dense_ggn_with_tied_embeddings(lora, forbid_fallback):
    model = synthetic.make_gpt2(n_embd=4)
    if lora:
        from peft import LoraConfig, get_peft_model

        lora_config = LoraConfig(
            r=2, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False
        )
        model = get_peft_model(model, lora_config)
    model, rows = model.double(), [{"input_ids": ids} for ids in ([3, 4, 3], [5, 1], [2, 2, 7, 0])]
    ids = [torch.tensor([row["input_ids"]]) for row in rows]
    expected = compute_dense_ggn(
        model,
        lambda: ((model(tokens).logits[0, :-1], tokens[0, 1:]) for tokens in ids),
        F.cross_entropy,
    )
    batches = [pad_rows(rows[:2]), pad_rows(rows[2:])]
    assert_weights_close(hessian_diagonal(model, batches, "exact", task="language"), expected, 1e-6)


class CrossAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(4, 2, 6, batch_first=True)
        self.cross_attention, self.head = nn.MultiheadAttention(4, 2), nn.Linear(4, 2)

    def forward(self, text, memory):
        query, memory = self.encoder(text).transpose(0, 1), memory.transpose(0, 1)
        return self.head(self.cross_attention(query, memory, memory)[0].mean(0))


def test_attention_diagonal_matches_dense_ggn_with_tuple_inputs(forbid_fallback):
    model, x, y = (
        CrossAttention().double(),
        (make_float_sampler(3, 4)(), make_float_sampler(5, 4)()),
        make_integer_sampler(2)(),
    )
    rows = ((model(x[0][[index]], x[1][[index]]), y[[index]]) for index in range(5))
    expected = compute_dense_ggn(model, lambda: rows, F.cross_entropy)
    assert_weights_close(hessian_diagonal(model, [(x, y)], "exact"), expected)


def test_loss_without_curvature_uses_squared_gradients():
    model, x, y = nn.Linear(4, 1).double(), make_float_sampler(4)(), make_float_sampler()()
    actual = hessian_diagonal(model, [(x, y)], "exact", task=synthetic.compute_pinball_loss)
    torch.testing.assert_close(actual["weight"][0], x.square().sum(0) / 4)


@pytest.mark.integration
def test_transposed_weight_swaps_kronecker_factors():
    from transformers.pytorch_utils import Conv1D

    x, y = torch.randn(7, 4), torch.zeros(7, 1)
    factors = compute_kronecker_factors(Conv1D(1, 4), x, y, task=Regression())
    torch.testing.assert_close(factors["weight/outputs"], x.T @ x)
    torch.testing.assert_close(factors["weight/inputs"], torch.tensor([[2.0 * 7]]))
