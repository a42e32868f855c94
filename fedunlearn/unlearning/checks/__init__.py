"""Checks of an unlearned model that need no retrained reference."""
