"""A gateway sweeps its sessions in slices, and gives them slack for as long as it is behind."""

from unittest import mock

import pytest

from duplex import load_config
from duplex.server.actor import SessionActor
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


@pytest.mark.parametrize(("crowd", "sliced"), [(10, 10), (20, 20), (100, 31)])
def test_a_crowd_is_woken_in_slices_until_the_next_sweep_can_wait_no_longer(crowd, sliced):
    lags_s, woken = [], []
    sessions = Sessions(load_config(SCRIPTED[1]), mock.Mock(), mock.Mock(), [], lags_s.extend)

    def wake(session):
        woken.append(session)
        clock.return_value += 0.00199

    with (
        mock.patch("time.monotonic", return_value=100.0) as clock,
        mock.patch("asyncio.get_running_loop") as loop,
    ):
        admitted = [sessions.admit(place, mock.Mock(), mock.Mock()) for place in range(crowd)]
        with mock.patch.multiple(SessionActor, wake_at=0, wake=wake):
            for _ in range(20):
                _, sweep, due_at = loop().call_later.call_args.args
                clock.return_value = max(clock.return_value, due_at)
                sweep(due_at)
                _, sweep, due_at = loop().call_later.call_args.args
                for count in range(1, sliced + 1):
                    loop().call_soon.call_args.args[0]()
                    if due_at <= clock.return_value and count < sliced:
                        sweep(due_at)
                    assert len(woken) % crowd == count % crowd
    assert woken[: 19 * crowd] == admitted * 19
    assert all(session.is_crowded for session in admitted)
    assert lags_s[-1] == pytest.approx(max(0, 0.00199 * crowd - 0.02), abs=1e-6)
