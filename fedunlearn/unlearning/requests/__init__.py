"""Parsing requests, and resolving them against the clients' data."""
