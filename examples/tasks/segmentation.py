"""A small U-Net that segments a disc in a noisy image."""

import numpy as np

import fedunlearn

generator = np.random.default_rng(0)
(pixel_rows, pixel_columns), centers = np.mgrid[:12, :12], generator.uniform(3, 9, (2, 240, 1, 1))
masks = (np.hypot(pixel_rows - centers[0], pixel_columns - centers[1]) < 3).astype(int)
images = masks[:, None] + generator.normal(0, 0.5, (240, 1, 12, 12))
clients = {
    name: (images[index::4], masks[index::4])
    for index, name in enumerate(["east", "north", "west"])
}
model = {"name": "unet", "channels": [8, 16]}

run = fedunlearn.Run(model, clients, test=(images[3::4], masks[3::4]), task="segmentation")
run.train(rounds=8, optimizer="adamw", lr=0.01, batch_size=16)
result = run.forget(clients=["north"])
print(result, result.table.retain_test_dice, sep="\n")
