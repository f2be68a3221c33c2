"""Real callers are mixed with other real speech and with the agent's echo, and put to the core.

`--webrtc` puts that library's echo canceller before the core, told the true delay.
It needs pywebrtc-audio.
"""

import argparse
from collections import defaultdict
from functools import cache
from itertools import cycle

import numpy as np

from benchmarks.room_call import RATE_HZ, Line, RoomCall, at_level, impulse_response
from duplex import load_config
from duplex.audio.files import read_audio
from duplex.session.events import AudioDelta, Paused, ResponseEnded, SpeechStarted, SpeechStopped
from duplex_stages.asr.whisper.stage import WhisperStage
from tests.support import people, speech

CALLER_DBFS = -24
AGENT_DBFS = -22
REPLIES = (
    "That comes to $5 for the ticket, and the next bus leaves at 4:15. Shall I book it for you?",
    "Of course.",
    "You can walk to the corner of the park, and take any bus that goes downtown from there.",
)


@cache
def replies():
    voice = "en_US-ljspeech-medium"
    return [at_level(speech.synthesise(text, RATE_HZ, voice), AGENT_DBFS) for text in REPLIES]


@cache
def clips(folder, *prefixes):
    """Return a folder's clips, each cut at the end of its speech where that is known."""
    rows = [row for row in people.rows(folder) if row["file"].startswith(prefixes or "")]
    ends = [round((float(row.get("end", 60)) + 0.1) * RATE_HZ) for row in rows]
    return [read_audio(row["path"], RATE_HZ)[:end] for row, end in zip(rows, ends, strict=True)]


def caller(index, drop_db=0, folder="turns"):
    turns = clips(folder)
    return at_level(turns[index * 7 % len(turns)], CALLER_DBFS - drop_db)


@cache
def pairs():
    """Return two turns by each caller who has that many. A file's name begins with its call."""
    calls = defaultdict(list)
    for each, samples in zip(people.rows("turns"), clips("turns"), strict=True):
        calls[each["file"].rpartition("_")[0]].append(samples)
    return [turns[:2] for turns in calls.values() if len(turns) > 1]


def in_room(samples, reverb_s, seed):
    samples = np.pad(samples, (0, round(reverb_s * RATE_HZ)))
    size = 1 << len(samples).bit_length() + 1
    room = np.fft.rfft(impulse_response(reverb_s, seed), size)
    return np.fft.irfft(np.fft.rfft(samples, size) * room)[: len(samples)]


def others(index, below_db, talkers=1, reverb_s=0.4):
    """Return half a minute of read speech from across a room: a television, or babble."""
    read = [at_level(clip, 0) for clip in clips("words", "librispeech")]
    order = np.random.default_rng(index)
    mix = sum(
        np.resize(np.concatenate([read[i] for i in order.permutation(len(read))]), 30 * RATE_HZ)
        for _ in range(talkers)
    )
    return at_level(in_room(mix, reverb_s, index), CALLER_DBFS - below_db)


def take_turn(call, samples):
    """Return how long after the speech its turn ended, up to 6 s, or None if it made no turn."""
    stopped = call.count(SpeechStopped)
    call.say(samples)
    ended_at = call.now
    call.listen(0.1)
    if call.count(SpeechStarted) == stopped:
        call.listen(0.7, SpeechStarted)  # faint speech is judged at its first pause
    if call.count(SpeechStarted) > call.count(SpeechStopped):
        call.listen(6, SpeechStopped)
    return call.now - ended_at if call.count(SpeechStarted) > stopped else None


def introduced(index, said=None, **options):
    """Return a call in which the caller has spoken, and the reply has just begun."""
    call = RoomCall(said or replies(), client_can_pause=bool(index % 2), **options)
    call.listen(0.5)
    take_turn(call, caller(index))
    call.listen(2, AudioDelta)
    return call


def backgrounds(count):
    print("| Background | Ended in 2 s: first | next | Median wait | Makes a turn itself |")
    kinds = ("Television", 1, 0.4), ("Television, no reverberation", 1, 0), ("Babble", 5, 0.4)
    for name, talkers, reverb_s, below_db in [
        ("None", 1, 0, 200),
        *[(*kind, db) for kind in kinds for db in (20, 30)],
    ]:
        first, later, cancelled = [], [], 0
        for index in range(count):
            call = RoomCall(replies(), background=others(index, below_db, talkers, reverb_s))
            call.listen(2 * (index % 2))
            first.append(take_turn(call, caller(index)) or np.inf)
            started = call.count(SpeechStarted)
            call.listen(8)
            cancelled += call.count(SpeechStarted) > started
            later.append(take_turn(call, caller(index + 1)) or np.inf)
        ended = [f"{sum(wait < 2 for wait in waits)}/{count}" for waits in (first, later)]
        label = f"{name}, -{below_db} dB" if below_db < 100 else name
        row(label, *ended, f"{np.median(later):.2f} s", f"{cancelled}/{count}")


def lasting_backgrounds(count):
    """Turn a television on after the caller's first turn, and leave the caller silent for 40 s."""
    print("| Television | Makes a turn | Turns in all | Answer heard | A noise makes a turn |")
    answers = clips("sounds", "getgoing", "command_no")
    noises = clips("sounds", "office_door", "office_knock", "office_drawer", "office_key")
    for below_db, reverb_s in (20, 0.4), (20, 0), (28, 0.4), (28, 0):
        turns, heard = [], np.zeros(2, int)
        for index in range(count):
            call = introduced(index, replies()[1:2])
            call.background = others(index, below_db, reverb_s=reverb_s)
            started = call.count(SpeechStarted)
            call.listen(40)
            turns.append(call.count(SpeechStarted) - started)
            for column, sounds in enumerate((answers, noises)):
                call = introduced(index, replies()[:1])
                call.background = others(index, below_db, reverb_s=reverb_s)
                call.listen(9, ResponseEnded)
                call.listen(1)
                started = call.count(SpeechStarted)
                call.say(at_level(sounds[index * 3 % len(sounds)], CALLER_DBFS))
                heard[column] += call.count(SpeechStarted) > started
        counts = [f"{each}/{count}" for each in (np.count_nonzero(turns), *heard)]
        row(f"-{below_db} dB, reverberation {reverb_s} s", counts[0], str(sum(turns)), *counts[1:])


def distant_talkers(count):
    print("| A distant talker makes a turn | Over a reply | 1 s after it | 5 s after it |")
    for below_db, reverb_s in (20, 0.4), (30, 0.4), (20, 0), (30, 0):
        turns = np.zeros(3, int)
        for index in range(count):
            talker = others(index, below_db, reverb_s=reverb_s)[: 4 * RATE_HZ]
            for column, wait_s in enumerate((None, 1, 5)):
                call = introduced(index, replies()[1:2] if wait_s else None)
                if wait_s:
                    call.listen(9, ResponseEnded)
                    call.listen(wait_s)
                turns[column] += take_turn(call, talker) is not None
        row(f"-{below_db} dB, reverberation {reverb_s} s", *(f"{each}/{count}" for each in turns))


def quiet_callers(count):
    """Have each caller say a second turn more quietly, and say it again if it is not heard."""
    print("| The caller | Heard whole at once | Heard by the second try |")
    callers = pairs()[:count]
    for name, before_db, after_db, wait_s, reverb_s, noise_dbfs in [
        ("At -45 dBFS throughout", 21, 21, 0.7, 0, -120),
        *[(f"Drops by {db} dB", 0, db, 0.7, 0, -120) for db in (10, 20, 30)],
        ("Drops by 20 dB, in noise at -60 dBFS", 0, 20, 0.7, 0, -60),
        ("Drops by 20 dB, after 5 s", 0, 20, 5, 0, -120),
        ("Drops by 20 dB, and moves away", 0, 20, 0.7, 0.4, -120),
        ("Drops by 10 dB, over the reply", 0, 10, None, 0, -120),
    ]:
        tries = []
        noise = np.random.default_rng(0).normal(0, 10 ** (noise_dbfs / 20), 5 * RATE_HZ)
        for index, (first, second) in enumerate(callers):
            second = in_room(second, reverb_s, index) if reverb_s else second
            second = at_level(second, CALLER_DBFS - after_db)
            call = RoomCall(replies()[1:2] if wait_s else replies(), background=noise)
            take_turn(call, at_level(first, CALLER_DBFS - before_db))
            call.listen(4, ResponseEnded if wait_s else AudioDelta)
            call.listen(wait_s or 1)
            heard = take_turn(call, second) is not None
            call.listen(2)
            is_whole = heard and not has_set_aside(call)
            tries.append((is_whole, heard or take_turn(call, second) is not None))
        row(name, *(f"{each}/{len(callers)}" for each in np.sum(tries, axis=0)))


def fading_callers(count):
    """Have each caller say the second half of a long utterance more quietly."""
    print("| Nothing set aside after a drop of | At once | After 0.4 s | Over the reply |")
    long = [each for each in [*clips("words"), *clips("paused")] if len(each) > 4 * RATE_HZ]
    long = long[:: max(1, len(long) // count)][:count]
    for drop_db in 12, 16, 20:
        whole = np.zeros(3, int)
        for samples in long:
            first, second = np.array_split(samples, 2)
            first, second = at_level(first, CALLER_DBFS), at_level(second, CALLER_DBFS - drop_db)
            for column, pause_s in enumerate((0, 0.4, None)):
                call = RoomCall(replies())
                if pause_s is None:
                    take_turn(call, first)
                    call.listen(4, AudioDelta)
                else:
                    call.say(first)
                call.listen(1 if pause_s is None else pause_s)
                call.say(second)
                call.listen(2.5)
                whole[column] += not has_set_aside(call)
        row(f"{drop_db} dB", *(f"{each}/{len(long)}" for each in whole))


def has_set_aside(call):
    return any(each.what == "background speech" for each in call.set_aside)


def loud_sounds(_count):
    """Put each sound that is not speech between two of a caller's phrases, 25 dB above them."""
    sounds = [e for e in people.rows("sounds") if e["file"].startswith(("office", "sneeze", "dog"))]
    kept = []
    for each, pair in zip(sounds, cycle(pairs())):
        sound = at_level(read_audio(each["path"], RATE_HZ), CALLER_DBFS + 10)
        first, second = (at_level(samples, CALLER_DBFS - 15) for samples in pair)
        call = RoomCall(replies()[1:2])
        take_turn(call, np.concatenate([first, sound, second]))
        call.listen(7)
        kept.append(take_turn(call, first) is not None and not has_set_aside(call))
    row("Nothing of the caller's is set aside after a loud sound", f"{sum(kept)}/{len(kept)}")


def clean_calls(count):
    """Compare whole turns with what the detector alone makes of them."""
    same = 0
    turns = [*clips("paused"), *clips("turns"), *clips("words", "librispeech", "an4", "harper")]
    turns = turns[:: max(1, len(turns) // (8 * count))]
    for samples in turns:
        ends = []
        for is_gated in (True, False):
            call = RoomCall(replies())
            call.configure(auto_respond=False)
            if not is_gated:
                call.core._floor._foreground.admits = lambda frame, is_echo: frame.is_speech
            call.say(samples)
            call.listen(1)
            ends.append([call.time_of(event) for event in call.all(SpeechStopped)])
        same += ends[0] == ends[1]
    row("Clean turns that end as with no gate", f"{same}/{len(turns)}")


def echoes(count, canceller):
    print("| Echo | Talks to itself | Pauses in a reply | Interrupted | Median | Answer heard |")
    for delay_s, loss_db, reverb_s in [
        (0.15, 20, 0.3),
        (0.3, 6, 0.4),
        (0.9, 6, 0),
        (0.9, 6, 0.4),
        (1.5, 6, 0.4),
    ]:
        self_talk = pauses = answered = 0
        stops = []
        for index in range(count):
            line = Line(delay_s + 0.0037 * index, loss_db, reverb_s)
            call = introduced(index, line=line, process=canceller(delay_s))
            started = call.count(SpeechStarted)
            call.listen(9)
            is_clean = call.count(SpeechStarted) == started
            pauses += call.count(Paused)
            take_turn(call, caller(index + 1))
            started = call.count(SpeechStarted)
            call.listen(4)
            self_talk += not is_clean or call.count(SpeechStarted) > started
            take_turn(call, caller(index + 2))
            call.listen(9, ResponseEnded)
            call.listen(0.2)
            answered += take_turn(call, caller(index + 3)) is not None
            call.listen(3)
            began_at, started = call.now, call.count(SpeechStarted)
            take_turn(call, caller(index + 4))
            stops += [call.time_of(e) - began_at for e in call.all(SpeechStarted)[started:][:1]]
        row(
            f"{delay_s} s, -{loss_db} dB, reverberation {reverb_s} s",
            f"{self_talk}/{count}",
            f"{pauses / max(1, count // 2):.1f}",
            f"{len(stops)}/{count}",
            f"{np.median(stops or np.inf):.2f} s",
            f"{answered}/{count}",
        )


def words_over_echoes(_count):
    """Say each short sound over a reply and its echo, to the default recogniser."""
    print('| Echo | "Stop" or "no" stops the reply | A noise or a backchannel does |')
    config = load_config("cpu", {"stages.asr.threads": 1})
    options = {"recogniser": WhisperStage(config.stages["asr"]), "config": "cpu"}
    sounds = [each for each in people.rows("sounds") if each["kind"] != "sentence"]
    for delay_s, loss_db, reverb_s in (0, 200, 0), (0.3, 20, 0.2), (0.3, 6, 0.4), (0.9, 6, 0):
        stops = defaultdict(list)
        for index, each in enumerate(sounds):
            call = introduced(1, line=Line(delay_s, loss_db, reverb_s), **options)
            call.listen(2.5 + index % 4 / 2)
            call.say(at_level(read_audio(each["path"], RATE_HZ), CALLER_DBFS))
            call.listen(0.8)
            ended = call.all(ResponseEnded)
            stops[each["expect"]].append(any(reply.status == "cancelled" for reply in ended))
        label = f"{delay_s} s, -{loss_db} dB, reverberation {reverb_s} s" if delay_s else "None"
        row(label, *(f"{sum(stops[kind])}/{len(stops[kind])}" for kind in ("stop", "continue")))


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    callers = (quiet_callers, fading_callers, loud_sounds, clean_calls)
    measures = (backgrounds, lasting_backgrounds, distant_talkers, *callers, words_over_echoes)
    parts = {each.__name__: each for each in measures}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(parts)}, echoes")
    parser.add_argument("--calls", type=int, default=20, help="for each figure")
    parser.add_argument("--webrtc", action="store_true")
    options = parser.parse_args()
    if not people.rows("turns"):
        print(f"There are no recordings in {people.FOLDER}. Set DUPLEX_PEOPLE.")
        return

    def canceller(delay_s):
        if options.webrtc:
            from pywebrtc_audio import EchoCanceller

            return EchoCanceller(RATE_HZ, stream_delay_ms=round(delay_s * 1000)).process
        return None

    parts["echoes"] = lambda count: echoes(count, canceller)
    for name in options.parts or parts:
        parts[name](options.calls)


if __name__ == "__main__":
    main()
