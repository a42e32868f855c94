"""Typed settings. Importing them loads neither PyTorch nor Hydra."""
