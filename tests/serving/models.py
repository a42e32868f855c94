"""A user's model for sequences of tokens."""

import numpy as np
from torch import nn


class TokenClassifier(nn.Module):
    """Classifies the mean embedding of a row's unpadded tokens."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(12, 4), nn.Linear(4, 2)

    def forward(self, input_ids, attention_mask):
        mask = attention_mask[..., None]
        input_ids = input_ids.view(len(input_ids), -1)  # `len` must not fix the batch size
        return self.head((self.embedding(input_ids) * mask).sum(1) / mask.sum(1))


def make_token_items(count):
    """Return items of 2 to 8 tokens, none of which is 0."""
    generator = np.random.default_rng(0)
    return [
        {"input_ids": generator.integers(1, 12, 2 + index % 7).tolist(), "label": index % 2}
        for index in range(count)
    ]
