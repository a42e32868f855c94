"""Attacks and probes that measure what a model has memorized."""
