"""The race measures our server against the peer, and against an earlier release of itself."""
