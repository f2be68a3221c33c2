"""A gateway waits for sleeping stages, and keeps what its callers send meanwhile."""
