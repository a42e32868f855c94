"""Plain PyTorch: nothing here knows Flower or Hydra."""
