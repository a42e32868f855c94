"""The mechanisms that protect replies: minimum sample counts, secure aggregation and DP."""
