"""A gateway takes the requests of sleep mode, and holds its callers while the stages wake."""
