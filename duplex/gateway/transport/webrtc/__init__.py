"""A WebRTC connection carries audio on a track, and messages on a data channel.

aiortc supplies DTLS, SCTP and the parsers. Its peer connection, its ICE agent and its jitter buffer
are not used. These layers are joined by private methods, so `pyproject.toml` admits only the minor
version of aiortc that the tests have passed on.
"""
