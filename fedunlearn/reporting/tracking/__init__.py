"""`track=[...]`: curves and results in TensorBoard, MLflow and Weights & Biases."""
