"""Local training: optimizers, DP-SGD, watermarks, parameter masks and SALSA."""
