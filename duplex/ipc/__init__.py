"""Shared-memory rings, their doorbells and the job board."""
