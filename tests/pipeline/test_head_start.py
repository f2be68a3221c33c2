"""Replies under overload, in virtual time."""

from duplex.pipeline.priority import Priority
from duplex.pipeline.worker import head_start, scheduler
from tests.pipeline.crowd import Crowd


def without_head_starts(monkeypatch):
    monkeypatch.setattr(head_start, "_MAX_CROWD_S", 0)
    monkeypatch.setattr(head_start, "_REPLY_S", 0)


def test_at_twice_the_load_that_fits_replies_are_late_but_whole(monkeypatch):
    crowd = Crowd(monkeypatch, callers=8, slowness=2.5).run(100)
    assert len(crowd.stalls) > 30
    assert not any(crowd.stalls)
    without_head_starts(monkeypatch)
    assert sum(Crowd(monkeypatch, callers=8, slowness=2.5).run(100).stalls) > 20


def test_where_speech_is_made_slower_than_it_plays_the_head_start_grows(monkeypatch):
    stalls = Crowd(monkeypatch, callers=4, slowness=9).run(400).stalls
    monkeypatch.setattr(head_start, "_REPLY_S", 0)
    assert 3 * sum(stalls) < sum(Crowd(monkeypatch, callers=4, slowness=9).run(400).stalls)


def test_on_a_very_slow_machine_no_reply_is_kept_until_it_counts_as_stalled(monkeypatch):
    waits_s = Crowd(monkeypatch, callers=1, slowness=30).run(400).waits_s
    assert len(waits_s) > 4
    assert max(waits_s) < 30


def test_a_request_for_a_file_is_not_kept_back_on_a_slow_machine(monkeypatch):
    def wait_s(priority):
        crowd = Crowd(monkeypatch, callers=1, slowness=30)
        steer = crowd.board.steer
        crowd.board.steer = lambda job, deadline, _, credit: steer(job, deadline, priority, credit)
        return crowd.run(200).waits_s[1]

    assert wait_s(Priority.BULK) < wait_s(Priority.INTERACTIVE) - 5


def test_a_lone_caller_is_not_held_back_on_a_machine_that_keeps_up(monkeypatch):
    waits_s = Crowd(monkeypatch, callers=1, slowness=3).run(60).waits_s
    without_head_starts(monkeypatch)
    assert waits_s
    assert waits_s == Crowd(monkeypatch, callers=1, slowness=3).run(60).waits_s


def test_a_lone_caller_has_all_the_cores_only_until_the_reply_has_a_lead(monkeypatch):
    sparing = Crowd(monkeypatch, callers=1, slowness=1).run(60)
    monkeypatch.setattr(scheduler, "_MIN_LEAD_S", 99)
    lavish = Crowd(monkeypatch, callers=1, slowness=1).run(60)
    assert sparing.widths[False] > 2 * sparing.widths[True]
    assert not lavish.widths[False]
    assert sparing.waits_s[0] == lavish.waits_s[0]
    assert not any(sparing.stalls)
