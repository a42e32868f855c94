"""Building a model, adapting its inputs and outputs, and handling its weights."""
