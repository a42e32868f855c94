"""The run directory and the clients' state files."""
