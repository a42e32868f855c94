"""Reports, receipts, tables and charts of results, and experiment trackers."""
