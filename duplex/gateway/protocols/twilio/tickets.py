"""A ticket takes what a signed webhook said to the call's stream, on any of our servers.

The ticket travels in the stream's parameters, and its tag in the stream's URL. Twilio signs that
URL, so whoever replays a webhook gets a ticket that they cannot use.
"""

import hmac
import re
import secrets
import time
from collections.abc import Mapping

import msgspec

from duplex.server.holds import Holds
from duplex.session.events import RefusedError

_LIFE_S = 60
# A SIP caller chooses their own address, and it may be put into the agent's instructions.
_ADDRESS = re.compile(r"[\w+:@.;=%-]{1,128}", re.ASCII)
_FIELDS = {"caller": "From", "called": "To", "call_id": "CallSid"}


class Ticket(msgspec.Struct, frozen=True):
    """A `Ticket` has only strings, as the parameters of a stream do."""

    agent: str
    """With "", the call gets `[session]`."""
    caller: str
    called: str
    call_id: str
    expires_at: str
    nonce: str

    @property
    def values(self) -> dict[str, str]:
        return {name: getattr(self, name) for name in _FIELDS}


class Tickets:
    """`Tickets` issues tickets, and lets each open one stream."""

    def __init__(self, auth_token: bytes, holds: Holds | None = None) -> None:
        self._key = hmac.digest(auth_token, b"duplex stream ticket", "sha256")
        self._holds = holds or Holds()

    def issue(self, agent: str, webhook: Mapping[str, str]) -> Ticket:
        given = {name: webhook.get(field, "") for name, field in _FIELDS.items()}
        values = {
            name: text if _ADDRESS.fullmatch(text) else "unknown" for name, text in given.items()
        }
        expires_at = str(int(time.time()) + _LIFE_S)
        return Ticket(agent, **values, expires_at=expires_at, nonce=secrets.token_hex(8))

    def tag(self, ticket: Ticket) -> str:
        return hmac.digest(self._key, msgspec.json.encode(ticket), "sha256")[:16].hex()

    def redeem(self, tag: str, parameters: Mapping[str, str]) -> Ticket:
        """Raises `RefusedError`."""
        ticket = Ticket(*(parameters.get(name, "") for name in Ticket.__struct_fields__))
        if not hmac.compare_digest(tag.encode(), self.tag(ticket).encode()):
            raise RefusedError("invalid_ticket", "the stream's parameters are not those we issued")
        expires_at = int(ticket.expires_at)
        if expires_at < time.time() or not self._holds.spend(f"ticket {tag}", expires_at):
            raise RefusedError("invalid_ticket", "the stream's ticket has expired or been used")
        return ticket
