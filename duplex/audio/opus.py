"""Moshi's stream and WebRTC share these, which need no codec to be loaded."""

from concurrent.futures import ThreadPoolExecutor

RATE_HZ = 24000
CLOCK_HZ = 48000  # of a stream's timestamps and positions, whatever its rate
ENCODING_THREAD = ThreadPoolExecutor(1, "opus")
"""All calls' Opus is encoded here, in the order in which it was handed over."""
MAX_ENCODING_S = 10
"""A call fails if it has waited this long for that thread."""
