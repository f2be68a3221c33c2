"""The commands and events of a native call."""

from duplex.session.events import *  # noqa: F403
