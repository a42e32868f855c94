"""The convex models: one linear layer on the inputs, or on fixed nonlinear features of them."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fedunlearn.core.config.model_settings import TABLE_MODEL, parse_convex_settings
from fedunlearn.core.config.schema import Column, ModelSpec
from fedunlearn.core.seeds import derive_seed
from fedunlearn.numerics.models.encoding import get_encoded_width

PENALTY = "penalty"  # the name of the setting, and of the buffer with the value in use
MIN_FEATURE_COUNT, FEATURES_PER_COLUMN = 96, 32
FEATURES_FOR_ALL_OUTPUTS = 512  # the Hessian grows with the square of outputs times features
COLUMNS_PER_FEATURE = 3  # on average
MAX_RAMPS_PER_COLUMN = 4
MAX_RAMP_COUNT = 256
RAMP_RANGE = 1.2  # of the knots, in standard deviations
# One penalty covers all weights, so these small scales make the prior favor a linear function.
RAMP_SCALE, MIXTURE_SCALE = 0.1, 0.125


class ConvexModel(nn.Module):
    """A linear `head` on the inputs, followed by the outputs of `expansion` if there is one."""

    def __init__(self, width: int, output_count: int, expansion: RandomFeatures | None) -> None:
        super().__init__()
        self.expansion = expansion
        self.head = nn.Linear(width + (expansion.width if expansion else 0), output_count)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)
        self.register_buffer(PENALTY, torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        """Return the outputs for a batch of inputs."""
        x = x.flatten(1).to(self.head.weight.dtype)
        return self.head(x if self.expansion is None else torch.cat([x, self.expansion(x)], 1))


class RandomFeatures(nn.Module):
    """Ramps `|x − knot|` of each numeric input, and `|w·x + b|` for random `w` on a few columns.

    Beside the linear inputs, absolute values span the same functions as ReLUs. The draws are the
    same in every run, and those of a column do not depend on other columns' numbers of categories.
    They are not stored, since NumPy never changes the stream of `RandomState`. Stored runs thus
    depend on the constants of this module.
    """

    projection: Tensor
    offsets: Tensor
    knots: Tensor

    def __init__(self, columns: Sequence[Column], feature_count: int) -> None:
        super().__init__()

        def create_state(*labels: object) -> np.random.RandomState:
            return np.random.RandomState(derive_seed(0, "random features", *labels) % 2**32)

        state, shape = create_state(), (len(columns), feature_count)
        density = min(1.0, COLUMNS_PER_FEATURE / len(columns))
        gains = (state.random_sample(shape) < density) / math.sqrt(density * len(columns))
        numbers, flags = gains * state.standard_normal((2, *shape))
        blocks = [
            numbers[[column.is_numeric for column in columns]],
            flags[[column.has_missing_values for column in columns]],
            *(
                gains[index] * create_state(index).standard_normal((count, feature_count))
                for index, column in enumerate(columns)
                if (count := column.category_count)
            ),
        ]
        self.numeric_count = len(blocks[0])
        self.feature_scale = MIXTURE_SCALE * math.sqrt(len(columns) / max(feature_count, 1))
        ramp_count = min(MAX_RAMPS_PER_COLUMN, MAX_RAMP_COUNT // max(self.numeric_count, 1))
        buffers = {
            "projection": np.concatenate(blocks),
            "offsets": state.standard_normal(feature_count),
            "knots": RAMP_RANGE
            * (2 * np.arange(ramp_count) + 1 - ramp_count)
            / max(ramp_count - 1, 1),
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.from_numpy(values).float(), persistent=False)
        self.width = self.numeric_count * ramp_count + feature_count

    def forward(self, x: Tensor) -> Tensor:
        """Return the features of encoded rows, whose numeric inputs come first."""
        ramps = (x[:, : self.numeric_count, None] - self.knots).abs().flatten(1)
        mixtures = (x @ self.projection + self.offsets).abs()
        return torch.cat([RAMP_SCALE * ramps, self.feature_scale * mixtures], 1)


def build_convex_model(spec: ModelSpec) -> ConvexModel:
    """Build `model=linear` or `model=random_features`. Two classes get one output, the log odds."""
    columns = spec.columns or [Column(name="", is_numeric=True)] * math.prod(spec.shape)
    output_count = spec.outputs or (1 if spec.classes == 2 else spec.classes)
    settings, expansion = parse_convex_settings({"name": spec.name, **spec.arguments}), None
    if spec.name == TABLE_MODEL:
        if (features := settings.features) is None:
            limits = FEATURES_PER_COLUMN * len(columns), FEATURES_FOR_ALL_OUTPUTS // output_count
            features = max(MIN_FEATURE_COUNT, min(limits))
        expansion = RandomFeatures(columns, features)
    return ConvexModel(get_encoded_width(columns), output_count, expansion)
