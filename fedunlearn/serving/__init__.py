"""Apply a run's model to new rows, and export it to ONNX."""
