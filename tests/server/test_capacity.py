"""Admission by what a caller costs."""

import pytest

from duplex.server.capacity import Capacity


def serve(capacity, calls, share, seconds):
    for now in range(1, seconds + 1):
        capacity.measure(now, [0.001 * calls * now, share * calls * now], calls)


@pytest.mark.parametrize(("estimate", "places"), [(0, 50), (0.11, 7), (0.3, 2), (5, 1)])
def test_before_any_call_the_places_follow_from_the_estimate(estimate, places):
    assert Capacity(0, [0, 0], [0, estimate]).places(50) == places


@pytest.mark.parametrize(("share", "places"), [(0.02, 21), (0.21, 4)])
def test_calls_correct_the_estimate_either_way(share, places):
    capacity = Capacity(0, [0, 0], [0, 0.11])
    serve(capacity, 3, share, 200)
    assert capacity.places(50) == places


def test_callers_who_have_not_yet_spoken_do_not_look_cheap():
    capacity = Capacity(0, [0, 0], [0, 0.25])
    serve(capacity, 3, 0, 6)
    assert capacity.places(50) == 3


def test_an_idle_server_forgets_a_costly_caller():
    capacity = Capacity(0, [0, 0], [0, 0.11])
    serve(capacity, 1, 1, 100)
    assert capacity.places(50) == 1
    capacity.measure(400, [0.1, 100], 0)
    assert capacity.places(50) == 7
