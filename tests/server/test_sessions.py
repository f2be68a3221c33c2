"""A gateway that is behind gives its sessions slack, and takes it back once it has caught up."""

from unittest import mock

import pytest

from duplex import load_config
from duplex.server.sessions import Sessions
from tests.support.serving import SCRIPTED


@pytest.mark.parametrize(("lead_ms", "slack_s"), [(300, 0.04), (80, 0.02)])
def test_sessions_have_slack_only_while_the_loop_keeps_being_late(lead_ms, slack_s):
    config = load_config(SCRIPTED[1], {"playback.lead_ms": lead_ms})
    sessions = Sessions(config, mock.Mock(), mock.Mock(), [], mock.Mock())
    with (
        mock.patch("time.monotonic", return_value=100.0) as clock,
        mock.patch("asyncio.get_running_loop") as loop,
    ):
        session = sessions.admit(0, mock.Mock(), mock.Mock())

        def slack_after(lags_s):
            for lag_s in lags_s:
                delay_s, sweep, due_at = loop().call_later.call_args.args
                clock.return_value += delay_s + lag_s
                sweep(due_at)
            return session.slack_s

        assert slack_after([0, 0, 0, 0.1] + [0] * 20) == 0, "one stall is not a backlog"
        assert slack_after([0.01] * 20) == slack_s
        assert slack_after([0] * 30) == slack_s
        assert slack_after([0] * 100) == 0
