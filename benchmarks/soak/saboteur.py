"""Kills and freezes the stages and the gateways of a soak's own servers."""

import math
import signal
import time
from dataclasses import dataclass

from tests.support.serving import Server

# The server's back-off doubles until a process has served for a minute. After this many deaths in
# a row it is 1.6 s, and the process is left in peace for that minute.
_MAX_IN_A_ROW = 5
_STEADY_S = 75


@dataclass
class Victim:
    """A stage's process, by the stage's name."""

    server: Server
    name: str | int
    pid: int = 0
    struck_at: float = -math.inf
    in_a_row: int = 0

    def strike(self, rng, tally):
        """Does nothing if the process is not back yet, or is owed its peace."""
        if time.monotonic() - self.struck_at > _STEADY_S:
            self.in_a_row = 0
        pid = self._latest_pid()
        process = next((each for each in self.server.processes if each.pid == pid), None)
        if process and pid != self.pid and self.in_a_row < _MAX_IN_A_ROW:
            what, number = rng.choice([("kills", signal.SIGKILL), ("hangs", signal.SIGSTOP)])
            self._hit(process, what, number, tally)
            self.pid, self.struck_at, self.in_a_row = pid, time.monotonic(), self.in_a_row + 1

    def _latest_pid(self):
        return self.server.pid_of(self.name)

    def _hit(self, process, what, number, tally):
        process.send_signal(number)
        tally.count(what)


class GatewayVictim(Victim):
    """A gateway, by its number. Only the connections that it held may be lost with it."""

    def _latest_pid(self):
        return self.server.gateways[self.name]

    def _hit(self, process, what, number, tally):
        tally.gateway_struck_at = time.monotonic()
        process.suspend()  # so that it accepts no more while its clients are listed
        tally.doomed_ports |= {each.raddr.port for each in process.net_connections() if each.raddr}
        super()._hit(process, f"gateway {what}", number, tally)
