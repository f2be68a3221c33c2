"""Replies under overload, in virtual time."""

import pytest

from duplex.pipeline.worker import head_start
from tests.pipeline.crowd import Crowd


def without_head_starts(monkeypatch):
    monkeypatch.setattr(head_start, "_MAX_CROWD_S", 0)
    monkeypatch.setattr(head_start, "_REPLY_S", 0)


@pytest.mark.parametrize(("callers", "slowness"), [(8, 2.5), (4, 6)])
def test_at_twice_the_load_that_fits_replies_are_late_but_whole(monkeypatch, callers, slowness):
    crowd = Crowd(monkeypatch, callers, slowness).run(40 * slowness)
    assert len(crowd.stalls) > 30
    assert not any(crowd.stalls[1:])  # the first has nothing to go by
    without_head_starts(monkeypatch)
    assert sum(Crowd(monkeypatch, callers, slowness).run(40 * slowness).stalls) > 20


def test_a_lone_caller_is_not_held_back_on_a_machine_that_keeps_up(monkeypatch):
    waits_s = Crowd(monkeypatch, callers=1, slowness=3).run(60).waits_s
    without_head_starts(monkeypatch)
    assert waits_s
    assert waits_s == Crowd(monkeypatch, callers=1, slowness=3).run(60).waits_s
