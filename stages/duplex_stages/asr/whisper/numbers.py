"""Whisper loops in a dictated number, miscounts it or stops before it, so it is read again."""

import statistics
from collections.abc import Sequence

from duplex_stages.asr.bursts import split_at_first_pause, syllables_in_bursts
from duplex_stages.asr.speech_presence import SpeechPresence
from duplex_stages.asr.spoken_language import ENGLISH
from duplex_stages.asr.whisper import dictation
from duplex_stages.asr.whisper.clips import Clip
from duplex_stages.asr.whisper.dictation import MIN_CHECKED_RUN, is_miscounted
from duplex_stages.asr.whisper.model import Decoding, Whisper
from duplex_stages.asr.whisper.pieces import are_clear, read_pieces
from duplex_stages.asr.whisper.repetition import repeats

_MIN_NUMBER_CONFIDENCE = 0.7
_MAX_RETRIED_S = 6  # a longer number that loops will loop again, and slowly


def digit_by_digit(whisper: Whisper, clip: Clip, greedy: Decoding) -> Decoding | None:
    """Decode a doubtful number again. Whisper keeps its place better in names than in figures."""
    if greedy.ran_on and clip.seconds > _MAX_RETRIED_S:
        return None
    is_doubtful = greedy.ran_on or greedy.confidence < _MIN_NUMBER_CONFIDENCE
    is_number = len(dictation.digits(greedy.text)) > 1 and dictation.ends_in_digit(greedy.text)
    if greedy.language != ENGLISH or not (
        (is_number and is_doubtful) or _stops_early(greedy, clip)
    ):
        return None
    named = whisper.decode_again(clip._replace(hint=dictation.HINT), greedy, greedy.window_s)
    text = dictation.in_figures(named.text)
    is_clear = not named.ran_on and named.confidence >= _MIN_NUMBER_CONFIDENCE
    if (
        is_clear
        and dictation.ends_in_digit(text)
        and dictation.differ_only_in_digits(text, greedy.text)
        and not _counts_worse(text, greedy, clip)
    ):
        return named._replace(text=text)
    if not (greedy.ran_on and is_number):
        return None
    searched = whisper.decode_again(clip, greedy, greedy.window_s, whisper.config.beam_size)
    return None if searched.ran_on or not dictation.ends_in_digit(searched.text) else searched


def _counts_worse(text: str, greedy: Decoding, clip: Clip) -> bool:
    """With names, Whisper may leave out an "oh", write "nine nine" once, or repeat a pair.

    In figures it adds digits mostly to a run, and the speech then has no room for them.
    """
    added = len(dictation.digits(text)) - len(dictation.digits(greedy.text))
    if greedy.ran_on or not added:
        return False
    bursts = syllables_in_bursts(clip.samples)
    if added > 0:
        return added > 1 and not dictation.has_room(text, bursts)
    has_run = dictation.longest_run(greedy.text) >= MIN_CHECKED_RUN
    return not has_run or dictation.has_room(greedy.text, bursts)


def in_pieces(
    whisper: Whisper, clip: Clip, whole: Decoding, presence: SpeechPresence
) -> Decoding | None:
    """Decode a few seconds at a time, if the whole shows signs of lost dictation."""
    has_loop = dictation.has_long_run(whole.text) or dictation.has_repeated_group(whole.text)
    has_loop &= whole.ran_on or clip.seconds > dictation.PIECE_S[1]
    is_misheard = _loops_in_a_word(whole)
    is_counted = is_misheard or dictation.is_number(whole.text)
    bursts = syllables_in_bursts(clip.samples) if is_counted else []
    is_off = len(bursts) > 1 and (is_misheard or is_miscounted(whole.text, bursts))
    stops_early = _stops_early(whole, clip)
    if not (has_loop or is_off or stops_early):
        return None
    pieces = read_pieces(whisper, clip, whole.language, presence, is_number=has_loop or is_off)
    text = " ".join(each.text.rstrip(".") for each in pieces)
    # The whole clip tells words and digits apart better, so it stands unless something is gained.
    if has_loop and not whole.ran_on and dictation.figures(text) == dictation.figures(whole.text):
        return whole
    is_better = (
        has_loop
        or (stops_early and dictation.units(text) > dictation.units(whole.text))
        or (is_off and _count_better(pieces, text, whole, bursts))
    )
    if not (pieces and is_better):
        return None
    confidence = statistics.fmean(each.confidence for each in pieces)
    no_speech = min(each.no_speech for each in pieces)
    return whole._replace(text=text, confidence=confidence, no_speech=no_speech, ran_on=False)


def _loops_in_a_word(decoding: Decoding) -> bool:
    """The word may be one that Whisper has made of a digit, such as "size" of "five"."""
    loops = decoding.ran_on or repeats(decoding.text)
    return loops and decoding.language == ENGLISH and not dictation.ends_in_spelling(decoding.text)


def _count_better(
    pieces: Sequence[Decoding], text: str, whole: Decoding, bursts: Sequence[int]
) -> bool:
    """Whether the pieces clearly have digits that the whole missed, or put its count right."""
    if not are_clear([each for each in pieces if dictation.digits(each.text)]):
        return False
    found, written = len(dictation.digits(text)), len(dictation.digits(whole.text))
    if dictation.differ_only_in_digits(text, whole.text):
        return written < found <= len(bursts) or not is_miscounted(text, bursts)
    if _loops_in_a_word(whole):
        return 2 * found > len(bursts) and not is_miscounted(text, bursts)
    # The hint can make digits of letters and words, so these must be more than such a change.
    added = dictation.units(text) - dictation.units(whole.text)
    return min(found - written, added) >= MIN_CHECKED_RUN


def _stops_early(decoding: Decoding, clip: Clip) -> bool:
    """Whisper writes "My number is..." for those words and any digits that follow a pause."""
    is_open = decoding.text.endswith("...") or decoding.text[-1:].isalpha()
    if is_open and decoding.language == ENGLISH:
        first, *rest = split_at_first_pause(clip.samples)
        if rest and dictation.syllables(decoding.text) <= sum(syllables_in_bursts(first)) + 1:
            return True
    return clip.seconds > dictation.PIECE_S[1] and dictation.stops_early(
        decoding.text, clip.seconds
    )
