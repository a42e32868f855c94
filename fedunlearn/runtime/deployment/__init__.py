"""A federation across processes and machines: one SuperLink, and a SuperNode for each client."""
