"""Saying what is wrong with a client's event, in the protocols that are JSON."""

from typing import Any

import msgspec

from duplex.gateway.connection import Frame
from duplex.session.events import Rejected

UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)


class _Envelope(msgspec.Struct):
    """As much as can be read of an event that is not valid."""

    event_id: Any = None


def malformed(frame: Frame, error: Exception) -> Rejected:
    try:
        event_id = msgspec.json.decode(frame, type=_Envelope).event_id
    except UNREADABLE:
        return Rejected("invalid_json", f"an event is one JSON object: {error}")
    problem = str(error)
    if problem.startswith("Invalid value") and problem.endswith("`$.type`"):
        code, problem = "unknown_event", f"this type of event is not supported: {problem}"
    else:
        code = "invalid_value"
    return Rejected(code, problem[:500], event_id if isinstance(event_id, str) else None)
