"""Stages, the processes that run them and the config that describes them."""
