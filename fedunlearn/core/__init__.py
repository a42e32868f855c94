"""Settings, requests, results, errors and atomic writes. Nothing here imports PyTorch or Flower."""
