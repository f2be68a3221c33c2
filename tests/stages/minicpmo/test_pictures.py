"""Pictures are sliced, and reach both of the Thinker's stages. The weights are the dummy's."""

import math
import threading
from concurrent.futures import wait

import pytest

from duplex import ContextError
from duplex.stage.payloads import Briefing, Hush, Message, Picture, Prompt, Sound, Usage, Voice
from duplex_stages.minicpmo.thinker import slicer
from duplex_stages.minicpmo.thinker.config import ThinkerConfig
from duplex_stages.minicpmo.thinker.entries import SlicedPicture
from duplex_stages.minicpmo.thinker.slicer import slice_picture
from duplex_stages.minicpmo.vision.encoder import table_entries
from tests.stages.minicpmo.checkpoints import rewrite, write_default_clip, write_random
from tests.stages.minicpmo.talking import run
from tests.stages.minicpmo.thinking import (
    Job,
    assert_same_thoughts,
    noise,
    photo,
    thinker,
    turn_thinker,
)


def count_batches(stage):
    """Return a list that gets the number of tiles in each call of the image encoder.

    Pictures are sliced at once, so that no race decides which of them share a call.
    """
    batches, vision, threads = [], stage._thinker._vision, stage._thinker.slicer._threads
    encode, submit = vision.encode, threads.submit
    threads.submit = lambda *work: wait([submit(*work)]).done.pop()
    vision.encode = lambda tiles: batches.append(len(tiles)) or encode(tiles)
    return batches


@pytest.mark.parametrize(
    ("size", "max_slices", "grid", "overview", "cell"),
    [
        ((640, 480), 1, (0, 0), (518, 392), None),
        ((20, 1), 9, (0, 0), (2002, 98), None),
        ((448, 448), 9, (0, 0), (448, 448), None),
        ((449, 449), 2, (1, 2), (448, 448), (630, 322)),
        ((640, 480), 9, (2, 1), (518, 392), (364, 546)),
        ((1280, 720), 9, (3, 2), (602, 336), (490, 406)),
        ((1920, 1080), 9, (4, 2), (602, 336), (420, 476)),
    ],
)
def test_a_picture_is_cut_into_the_makers_tiles(size, max_slices, grid, overview, cell):
    picture = SlicedPicture.of(photo(*size), max_slices)
    assert picture.grid == grid
    sizes = [(tile.shape[1], tile.shape[0]) for tile in slice_picture(picture)]
    assert sizes == [overview, *[cell] * (grid[0] * grid[1])]


def test_low_detail_is_never_sliced():
    assert SlicedPicture.of(photo(1280, 720, detail="low"), 9).grid.tiles == 1


def test_positions_leave_exact_arithmetic_only_where_the_makers_do():
    odd = [
        n for n in range(1, 81) if table_entries(n, 70).tolist() != [70 * i // n for i in range(n)]
    ]
    assert odd == [25, 49, 50, 55, 58, 77]


def call_with_camera(stage, seed, seconds=4):
    payloads = []
    for at in range(seconds):
        payloads += [Picture(photo(64, 48, 10 * seed + at)), Sound(noise(1, 10 * seed + at))]
    return Job(stage, Briefing("Hi."), *payloads, session=seed, seed=seed)


def test_callers_frames_share_a_pass_and_each_call_thinks_as_it_would_alone():
    batches = count_batches(stage := thinker(opening_units=1))
    together = run(stage, *(call_with_camera(stage, seed) for seed in range(3)))
    assert (max(batches), sum(batches)) == (3, 12)
    assert any(thought.tokens for job in together for thought in job.thoughts)
    for seed, job in enumerate(together):
        (alone,) = run(stage, call_with_camera(stage, seed))
        assert_same_thoughts(job.thoughts, alone.thoughts)


def test_a_long_call_with_a_camera_stays_within_the_shortest_context_that_sees():
    stage = thinker(context_tokens=400, batch_size=1)
    job = call_with_camera(stage, 1, seconds=14)
    run(stage, job, until=lambda: len(job.state.sequence.row) > 400)
    assert len(job.thoughts) == 14
    assert not ThinkerConfig(kind="", context_tokens=399).allows_pictures()


def test_frames_that_wait_do_not_lengthen_a_hush():
    stage = thinker(opening_units=0)
    job = call_with_camera(stage, 1, seconds=2)
    job.inbox.append(Hush())
    stage._pass_on_hushes(job)
    assert job.state.units._units_to_listen == 3


def ask(stage, *parts, session=0, earlier=()):
    return Job(stage, Prompt([*earlier, Message.of("user", parts)], Voice()), session=session)


def test_prompts_pictures_share_a_pass_and_each_reply_is_as_it_would_be_alone():
    images = [(photo(640, 480, seed), photo(64, 48, seed)) for seed in range(7)]
    batches = count_batches(stage := turn_thinker())
    jobs = run(stage, *(ask(stage, *each, "What?", session=at) for at, each in enumerate(images)))
    assert (batches[0], max(batches), sum(batches)) == (15, 15, 28)
    for at in (0, 6):
        (alone,) = run(stage, ask(stage, *images[at], "What?", session=10 + at))
        assert_same_thoughts(jobs[at].thoughts, alone.thoughts)
    assert jobs[0].thoughts[0].hidden != jobs[1].thoughts[0].hidden


@pytest.fixture
def decoding(monkeypatch):
    """No picture is decoded until this event is set."""
    may_go_on = threading.Event()
    monkeypatch.setattr(
        slicer, "slice_picture", lambda picture: may_go_on.wait(60) and slice_picture(picture)
    )
    yield may_go_on
    may_go_on.set()


def test_a_frame_that_is_being_decoded_holds_up_no_other_call_and_no_hush(decoding):
    stage = thinker()
    seeing = call_with_camera(stage, 1, seconds=1)
    blind = Job(stage, Briefing("Hi."), Sound(noise(1)), session=2)
    run(stage, seeing, blind, until=lambda: blind.thoughts)
    seeing.inbox.append(Hush())
    run(stage, seeing, until=lambda: seeing.of(Hush))
    assert not seeing.thoughts
    assert not stage.is_ready(seeing)
    decoding.set()
    run(stage, seeing)
    assert len(seeing.thoughts) == 1


def test_a_photo_that_is_being_decoded_holds_up_no_other_reply(decoding):
    stage = turn_thinker()
    seeing, cancelled = (ask(stage, photo(64, 48, at), session=at) for at in (1, 2))
    blind = ask(stage, "Hi.")
    run(stage, seeing, cancelled, blind, until=lambda: blind.done)
    assert not seeing.thoughts
    stage.close(cancelled)
    decoding.set()
    assert run(stage, seeing)[0].thoughts
    assert stage.wake_at() == math.inf


def test_a_picture_is_encoded_once_even_when_an_older_one_drops_out_before_it():
    batches = count_batches(stage := turn_thinker())
    old, new = (Message.of("user", [photo(64, 48, seed)]) for seed in range(2))
    run(stage, ask(stage, "One?", earlier=[old, new]))
    (again,) = run(stage, ask(stage, "Two?", earlier=[old, new]))
    run(stage, ask(stage, "Three?", earlier=[new]))
    assert sum(batches) == 2
    assert again.of(Usage)[-1].cached_tokens > 2 * 66


def test_pictures_that_overfill_the_context_are_refused_for_the_session_to_drop():
    stage = turn_thinker(context_tokens=1024)
    with pytest.raises(ContextError):
        ask(stage, photo(1920, 1080), photo(1920, 1080, 1))


def test_a_thinker_that_need_not_see_loads_a_checkpoint_with_no_image_encoder(tmp_path):
    write_random(tmp_path)
    write_default_clip(tmp_path)
    rewrite(tmp_path, lambda name, each: {} if name.startswith("vpm.") else {name: each})
    stage = turn_thinker(model=str(tmp_path), random_weights_seed=None, sees=False)
    job = Job(stage, Prompt([Message("user", "Hi.")], max_tokens=2))
    assert run(stage, job)[0].outcome == "length"
