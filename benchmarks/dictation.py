"""This dictates numbers to a whole session, and counts those that reach the model whole.

The detector, the turns and the agent's cutting in all have a chance to lose a digit here.
"""

import argparse

import jiwer

from benchmarks.real_rig import Models, RealRig
from duplex import events
from duplex.audio.formats import AudioFormat
from duplex.stage.payloads import LISTEN_RATE_HZ
from tests.support import dictation

# These are the card numbers that payment services publish for tests.
CARDS = ("4242424242424242", "5105105105105100", "5555555555554444", "378282246310005")


def heard(models, samples, detection):
    """Return the text of every turn that a caller's speech made."""
    rig = RealRig(models)
    rig.configure(turn_detection=detection, input_format=AudioFormat("pcm16", LISTEN_RATE_HZ))
    rig.play(500, samples, 6000)
    return [event.text for event in rig.all(events.Transcribed)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--verbose", action="store_true", help="show the numbers that went wrong")
    options = parser.parse_args()
    models, numbers = Models({}), [*dictation.NUMBERS, *CARDS]
    print("| Detection | Pause after each digit | Numbers heard whole | Digit errors |")
    print("|---|---|---|---|")
    for detection in "semantic", "silence":
        for take, pause_s in enumerate(dictation.PAUSES_S):
            turns = [heard(models, dictation.dictated(n, take)[0], detection) for n in numbers]
            found = [dictation.digits_in(" ".join(each)) for each in turns]
            wrong = [(n, t) for n, f, t in zip(numbers, found, turns, strict=True) if n != f]
            print(
                f"| {detection} | {pause_s} s | {len(numbers) - len(wrong)} of {len(numbers)} "
                f"| {jiwer.cer(numbers, found):.1%} |",
                flush=True,
            )
            if options.verbose:
                print(*wrong, sep="\n")


if __name__ == "__main__":
    main()
