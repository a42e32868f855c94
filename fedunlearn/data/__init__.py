"""Readers of clients' data, its validation, and the simulated federations."""
