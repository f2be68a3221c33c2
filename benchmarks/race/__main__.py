"""Race our server against Pipecat, plain and tuned, and against an earlier release.

The whole race takes about 25 minutes, and needs an idle machine. The parts are:

  delay      first audio, stalls, core-seconds and memory, against the peers
  semantic   first audio with semantic_vad, against the tuned peer
  start      the time from the command to serving, against the earlier release
  held       the most callers that are held, against the earlier release
  long       the cost of a turn in a call with a 1,500-word prompt and 25 turns
  peer-long  the same for the tuned peer, which runs only if it is named

`python -m benchmarks.decoder` compares the time of a token with llama.cpp's.
To measure another config by itself: python -m benchmarks.race --alone -- --config NAME
"""

import argparse
import contextlib
import math

from benchmarks.peer.install import install
from benchmarks.race import calls, parts, tables
from benchmarks.race.servers import Duplex, Pipecat, release

USUAL = {
    "delay": parts.delay,
    "semantic": parts.semantic,
    "start": parts.start,
    "held": parts.held,
    "long": parts.long,
}
PARTS = USUAL | {"peer-long": parts.peer_long}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=list(USUAL))
    add("--peers", nargs="+", choices=["tuned", "plain"], default=["tuned", "plain"])
    add("--against", default="beb0e94", metavar="REVISION", help="the earlier release")
    add("--alone", action="store_true", help="leave out the peers and the earlier release")
    add("--callers", type=positive, nargs="+", default=[1, 4], help="for the delay part")
    add("--held-from", type=positive, default=6, help="the first number of callers to try")
    add("--seconds", type=positive, help="of each run, in place of 60 and of the long call's turns")
    add("--profile", action="store_true", help="break each run down by process and stage")
    add("serve", nargs="*", help="after --, options for this checkout's `duplex serve`")
    return parser.parse_args()


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return number


def main() -> None:
    options = parse()
    chosen, peers, earlier = set(options.parts), [], None
    print(f"Processor: {tables.processor()}\nQuestions: {calls.questions()[1]}", flush=True)
    with contextlib.ExitStack() as stack:
        if not options.alone:
            peers = [Pipecat(tuned=name == "tuned") for name in options.peers]
        if peers and chosen & {"delay", "semantic"}:
            install()
        if not options.alone and chosen & {"start", "held"}:
            earlier = stack.enter_context(release(options.against))
        ours = Duplex(" ".join(["duplex", *options.serve]), tuple(options.serve))
        race = parts.Race(ours, peers, earlier, options.callers, options.seconds, options.held_from)
        comparisons: list[parts.Comparison] = []
        try:
            for name in options.parts:
                comparisons.extend(PARTS[name](race))
        finally:  # a race that is stopped still shows what it has measured
            for run in race.runs.values() if options.profile else []:
                tables.profile(run)
            show(comparisons)


def show(comparisons: list[parts.Comparison]) -> None:
    if comparisons:
        tables.heading("Ratios", "Figure", "Ours", "Theirs", "Ratio", "Target")
    for each in comparisons:
        figures = each.ours, each.theirs, each.ratio
        cells = ("-" if math.isnan(figure) else f"{round(figure, 2):g}" for figure in figures)
        tables.row(each.what, *cells, each.target)


if __name__ == "__main__":
    main()
