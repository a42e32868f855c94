"""Measurements of speed, memory and quality. None of this is in the wheel."""
