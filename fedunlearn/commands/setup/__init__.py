"""Connecting to the clients, and validating the data and the model before any long work."""
