"""Random translations and flips of images, drawn from the global CPU generator."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fedunlearn.numerics.training.optimizers import LocalTrainingConfig


def augment_images(
    images: Tensor, shift: int, flip: bool, batch_sizes: Sequence[int] | None = None
) -> Tensor:
    """Translate each image by up to `shift` pixels, and mirror a random half if `flip`.

    With `batch_sizes`, the result is that of one call for each batch.
    """
    image_count, _, height, width = images.shape
    offset_parts, flip_parts = [], []
    for size in batch_sizes or [image_count]:
        offset_parts.append(torch.randint(2 * shift + 1, (2, size, 1)))
        if flip:
            flip_parts.append(torch.rand(size, 1))
    row_offsets, column_offsets = torch.cat(offset_parts, 1)
    pixel_rows = row_offsets + torch.arange(height)
    pixel_columns = column_offsets + torch.arange(width)
    if flip:
        is_flipped = torch.cat(flip_parts) < 0.5
        pixel_columns = torch.where(is_flipped, pixel_columns.flip(1), pixel_columns)
    indices = (
        torch.arange(image_count)[:, None, None],
        pixel_rows[:, :, None],
        pixel_columns[:, None, :],
    )
    padded = F.pad(images, [shift] * 4).permute(0, 2, 3, 1)
    crops = padded[tuple(index.to(images.device, non_blocking=True) for index in indices)]
    return crops.permute(0, 3, 1, 2).contiguous()


def augment_batch(
    inputs: Tensor,
    targets: Tensor,
    local_config: LocalTrainingConfig,
    batch_sizes: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the augmented `inputs` and `targets`. See `augment_images` for `batch_sizes`.

    Targets with the height and width of the images are masks, and get the same transformation.
    """
    shift, flip = local_config.shift, local_config.flip
    if not (shift or flip):
        return inputs, targets
    if targets.ndim < 3 or targets.shape[-2:] != inputs.shape[-2:]:
        return augment_images(inputs, shift, flip, batch_sizes), targets
    masks = targets.reshape(len(targets), -1, *targets.shape[-2:])
    augmented = augment_images(torch.cat([inputs, masks.to(inputs)], 1), shift, flip, batch_sizes)
    inputs, masks = augmented.split([inputs.shape[1], masks.shape[1]], 1)
    return inputs.contiguous(), masks.reshape(targets.shape).to(targets.dtype)
