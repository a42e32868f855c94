"""Unlearning for a Flower app that keeps its own strategy, handlers, mods and data loading."""
