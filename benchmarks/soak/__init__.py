"""Callers against real servers, with stages killed and frozen, drops, slow readers and garbage."""
