"""Differential privacy: budgets, accounting and private replies."""
