"""A cancelled response ends at once, with the last `Usage` that its stage has sent."""

USAGE_EVERY_TOKENS = 8
"""Each `Usage` wakes the gateway, so a stage sends one with the first token and then this often."""
