"""Unlearning requests, the methods that process them, and the checks of their results."""
