"""Replies under overload, in virtual time."""

from duplex.pipeline.worker import head_start
from tests.pipeline.crowd import Crowd


def test_at_twice_the_load_that_fits_replies_are_late_but_whole(monkeypatch):
    crowd = Crowd(monkeypatch, callers=8, slowness=2.5).run(100)
    assert crowd.demand_s > 80
    assert len(crowd.stalls) > 30
    assert not any(crowd.stalls)
    monkeypatch.setattr(head_start, "_MAX_HEAD_START_S", 0)
    assert sum(Crowd(monkeypatch, callers=8, slowness=2.5).run(100).stalls) > 20


def test_a_lone_caller_is_never_held_back_however_slow_the_machine(monkeypatch):
    waits_s = Crowd(monkeypatch, callers=1, slowness=3).run(60).waits_s
    monkeypatch.setattr(head_start, "_MAX_HEAD_START_S", 0)
    assert waits_s
    assert waits_s == Crowd(monkeypatch, callers=1, slowness=3).run(60).waits_s
