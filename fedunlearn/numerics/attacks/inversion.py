"""Black-box model inversion: an evolutionary search over a small generative prior.

It is a lightweight substitute for MIRROR (An et al., 2022), which searches a StyleGAN's latents.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

LATENT_SIZE = 32
SEARCH_COUNT = 16
POPULATION_SIZE = 24
PARENT_COUNT = 6
GENERATION_COUNT = 25
MUTATION_STD = 0.4
PRIOR_WEIGHT = 0.1  # weight of a latent vector's squared norm in its fitness


@dataclass(frozen=True)
class Prior:
    """A Gaussian on the first principal components of public images."""

    mean: Tensor
    components: Tensor
    bounds: tuple[float, float]

    @classmethod
    def fit(cls, public_images: Tensor) -> Prior:
        """Fit the prior to `public_images`."""
        mean = public_images.mean(0)
        _, singular_values, components = torch.linalg.svd(
            (public_images - mean).flatten(1), full_matrices=False
        )
        components = (singular_values[:, None] * components)[:LATENT_SIZE] / len(
            public_images
        ) ** 0.5
        return cls(mean, components, (float(public_images.min()), float(public_images.max())))

    def decode_latents(self, latents: Tensor) -> Tensor:
        """Decode (samples, components) latent vectors to images within `bounds`."""
        return (self.mean + (latents @ self.components).view(-1, *self.mean.shape)).clamp(
            *self.bounds
        )


def invert_class(
    query_model: Callable[[Tensor], Tensor], label: int, prior: Prior, generator: torch.Generator
) -> Tensor:
    """Return the best reconstruction of the class `label` from each independent search.

    `query_model` maps images to log-probabilities, and is the attacker's only access to the model.
    """
    shape = SEARCH_COUNT, POPULATION_SIZE, len(prior.components)
    latents = torch.randn(shape, generator=generator)
    for _ in range(GENERATION_COUNT):
        scores = query_model(prior.decode_latents(latents.flatten(0, 1)))[:, label].view(shape[:2])
        fitness = scores - PRIOR_WEIGHT * latents.square().sum(2)
        parents = latents.take_along_dim(fitness.topk(PARENT_COUNT).indices[..., None], 1)
        # Uniform crossover among the parents, which also survive unchanged.
        latents = parents.gather(1, torch.randint(PARENT_COUNT, shape, generator=generator))
        latents += MUTATION_STD * torch.randn(shape, generator=generator)
        latents[:, :PARENT_COUNT] = parents
    return prior.decode_latents(latents[:, 0])
