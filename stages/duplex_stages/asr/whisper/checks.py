"""Whisper can loop, miscount digits, invent words or quote its hint, so its text is checked."""

import numpy as np

from duplex.stage.payloads import Transcript
from duplex_stages.asr import hints
from duplex_stages.asr.bursts import after_last_gap, syllables_in_bursts
from duplex_stages.asr.sound_labels import split_labels
from duplex_stages.asr.speech_presence import SpeechPresence
from duplex_stages.asr.spoken_language import ENGLISH
from duplex_stages.asr.whisper import dictation, numbers
from duplex_stages.asr.whisper.clips import PIECE_MARGIN, Clip
from duplex_stages.asr.whisper.config import FULL_WINDOW_S
from duplex_stages.asr.whisper.continuation import next_symbol
from duplex_stages.asr.whisper.model import Decoding, Whisper
from duplex_stages.asr.whisper.repetition import copies, fold, repeats

_MAX_SHORT_S = 2  # so short a clip holds a word or two, so a loop in it is Whisper's
_MIN_NUMBER_S = 1
_MIN_GREEDY_CONFIDENCE = 0.75  # above this, a beam search seldom finds better words
_MAX_SOUND_WORDS = 3  # Whisper seldom makes more different words than this of a cough or a bark
_SURE_LABEL = 0.5  # a sentence in loud noise has up to 0.2
_MIN_LABEL_PROBABILITY = 0.1  # a word in loud noise has up to 0.07
_MIN_OPENING_PROBABILITY = 1 / 3  # the likeliest first word of a noise has up to 0.22


def checked(
    whisper: Whisper, clip: Clip, decoding: Decoding, presence: SpeechPresence
) -> Transcript:
    """Return the transcript of a decoding. A doubtful one may be decoded again."""
    if clip.probe:
        return _probed(whisper, clip, decoding)
    discarded = []
    if unhinted := _without_hint(whisper, clip, decoding):
        discarded.append(decoding.text)
        clip, decoding = clip._replace(hint=""), unhinted
    in_pieces = None
    if clip.is_final:
        decoding = _without_blank(whisper, clip, decoding)
        if number := numbers.digit_by_digit(whisper, clip, decoding):
            decoding = number
        in_pieces = numbers.in_pieces(whisper, clip, decoding, presence)
        if in_pieces and decoding.ran_on:
            discarded.append(decoding.text)
        decoding = in_pieces or _searched(whisper, clip, _without_loop(whisper, clip, decoding))
        if not in_pieces and (text := _without_doubling(whisper, clip, decoding)) != decoding.text:
            discarded.append(decoding.text)
            decoding = decoding._replace(text=text)
    text = decoding.text
    # Clear pieces overrule the whole, whose first token may have been a label.
    is_speech = in_pieces and decoding.confidence >= _MIN_GREEDY_CONFIDENCE
    if not is_speech and _is_sound(whisper, clip, decoding):
        if word := _word_after_sound(whisper, clip, decoding, presence):
            decoding, text = word, fold(word.text)
        else:
            discarded.append(text)
            text = ""
    elif decoding.ran_on and (text := fold(text)) != decoding.text:
        discarded.append(decoding.text)
    if decoding.language == ENGLISH:
        text = dictation.with_zeros(text)
    alone = _transcript(whisper, decoding, text, discarded)
    return next_symbol(whisper, clip, alone) or alone


def _probed(whisper: Whisper, clip: Clip, probed: Decoding) -> Transcript:
    """A probe has words only if its start is far likelier to be a word than a sound label.

    This is stricter than for a whole turn, since a word that is refused is soon probed again.
    """
    is_sound = probed.is_invented
    if whisper.config.caches_silence and not is_sound:  # without it, Whisper writes no labels
        label, word = whisper.label_and_word_probabilities(clip, probed)
        is_sound = label > max(word / 2, _MIN_LABEL_PROBABILITY)
        if len(probed.text.split()) > 1 and word >= _MIN_OPENING_PROBABILITY:
            # The last word is cut short, and its doubt says nothing of whether a phrase has begun.
            confidence = max(probed.confidence, whisper.config.profile.thresholds.phrase)
            probed = probed._replace(confidence=confidence)
    if is_sound:
        return _transcript(whisper, probed, "", [probed.text])
    return _transcript(whisper, probed, probed.text, [])


def _transcript(
    whisper: Whisper, decoding: Decoding, text: str, discarded: list[str]
) -> Transcript:
    text, labels = split_labels(text)
    return Transcript(
        text,
        decoding.confidence,
        decoding.no_speech,
        language=decoding.language if text else None,
        thresholds=whisper.config.profile.thresholds,
        discarded=" ".join(filter(None, [*discarded, labels])),
    )


def _is_sound(whisper: Whisper, clip: Clip, decoding: Decoding) -> bool:
    """Whether Whisper hears no speech, or finds a sound label likelier than any word.

    It has as little confidence in an unfamiliar word as in a noise, so that alone is not enough.
    """
    thresholds = whisper.config.profile.thresholds
    if len(set(decoding.text.lower().split())) > _MAX_SOUND_WORDS:
        # A sentence may begin with a cough, so a label counts only against a short guess.
        is_guess = clip.seconds < _MAX_SHORT_S and decoding.confidence < thresholds.turn
        return decoding.is_invented or (
            is_guess and whisper.label_and_word_probabilities(clip, decoding)[0] > _SURE_LABEL
        )
    if decoding.is_invented and decoding.no_speech > thresholds.no_speech:
        return True
    label, word = whisper.label_and_word_probabilities(clip, decoding)
    if decoding.is_invented:
        return label > word
    # Doubtful words must be far likelier than a label, since a sneeze can come out even.
    is_doubtful = decoding.confidence < thresholds.word
    return label > max(word / 2 if is_doubtful else word, _MIN_LABEL_PROBABILITY)


def _word_after_sound(
    whisper: Whisper, clip: Clip, whole: Decoding, presence: SpeechPresence
) -> Decoding | None:
    """A cough makes Whisper doubt the word that follows it, so the last burst is tried alone.

    The tail of a cough can pass for a word too, but seldom clearly or as the whole gave it.
    """
    samples = after_last_gap(clip.samples) if clip.is_final else None
    if samples is None or not presence.has_speech(samples):
        return None
    clip = Clip(np.pad(samples, PIECE_MARGIN), whole.language)
    [alone] = whisper.decode([clip])
    is_clear = alone.confidence >= whisper.config.profile.thresholds.phrase
    is_word = is_clear or hints.is_from(alone.text, whole.text)
    return alone if is_word and not _is_sound(whisper, clip, alone) else None


def _without_hint(whisper: Whisper, clip: Clip, hinted: Decoding) -> Decoding | None:
    """Return a decoding with no hint, if the words came from the hint and not from the sound."""
    if not clip.hint or hinted.is_invented:
        return None
    is_sure = hinted.confidence >= whisper.config.profile.thresholds.word
    is_quoted = hints.is_from(hinted.text, clip.hint) or hints.may_echo(hinted.text, clip.hint)
    if is_sure and not (is_quoted or hinted.ran_on):
        return None
    unhinted = whisper.decode_again(clip._replace(hint=""), hinted, hinted.window_s)
    if hints.agree(fold(hinted.text), fold(unhinted.text)):
        return None
    # A hint is there to put a misheard word right, as "no" for "now".
    is_one_word = len(set(hinted.text.lower().split())) == 1
    is_word_heard = bool(split_labels(unhinted.text)[0]) and not unhinted.is_invented
    return None if is_word_heard and is_sure and is_one_word else unhinted


def _without_blank(whisper: Whisper, clip: Clip, greedy: Decoding) -> Decoding:
    """A number can be written in so many ways that a lone full stop is likelier than any one."""
    if any(map(str.isalnum, greedy.text)) or clip.seconds < _MIN_NUMBER_S:
        return greedy
    searched = whisper.decode_again(clip, greedy, greedy.window_s, whisper.config.beam_size)
    is_number = len(dictation.digits(searched.text)) >= dictation.MIN_CHECKED_RUN
    return searched if is_number and not searched.ran_on else greedy


def _without_loop(whisper: Whisper, clip: Clip, decoding: Decoding) -> Decoding:
    """A short window can make Whisper repeat itself. A longer one tells if the speaker did."""
    if decoding.ran_on and dictation.ends_in_spelling(decoding.text):
        return _respelled(whisper, clip, decoding)
    if decoding.ran_on and clip.seconds < _MAX_SHORT_S and len(fold(decoding.text).split()) <= 2:
        return decoding
    for window_s in (min(2 * decoding.window_s, FULL_WINDOW_S), FULL_WINDOW_S):
        is_doubtful = decoding.ran_on or repeats(decoding.text)
        if is_doubtful and not decoding.is_invented and window_s > decoding.window_s:
            earlier, decoding = decoding, whisper.decode_again(clip, decoding, window_s)
            if decoding.text == earlier.text and not decoding.ran_on:
                break
    return decoding


def _respelled(whisper: Whisper, clip: Clip, looped: Decoding) -> Decoding:
    """A spelling loops in a window of any length, and its letters cannot be folded."""
    hinted = clip._replace(hint=dictation.SPELLING_HINT)
    again = whisper.decode_again(hinted, looped, looped.window_s)
    if not (again.ran_on or hints.is_from(again.text, hinted.hint)):
        return again
    return looped._replace(text=dictation.cut_to_length(looped.text, clip.seconds), ran_on=False)


def _without_doubling(whisper: Whisper, clip: Clip, decoding: Decoding) -> str:
    """Cut a repeated phrase down to as many copies as the speech has syllables for.

    Syllables can run together, so unless each stands apart, a second decoding must agree.
    """
    written = copies(decoding.text)
    if len(written) == 1 or decoding.ran_on or decoding.is_invented:
        return decoding.text
    bursts = syllables_in_bursts(clip.samples)
    said = max(1, round(sum(bursts) / dictation.syllables(written[0])))
    is_distinct = sum(bursts) == len(bursts) >= dictation.MIN_CHECKED_RUN
    if said < len(written) and not is_distinct:
        window_s = decoding.window_s if clip.hint else min(2 * decoding.window_s, FULL_WINDOW_S)
        second = whisper.decode_again(clip._replace(hint=""), decoding, window_s)
        if not second.ran_on:
            said = max(said, round(dictation.units(second.text) / dictation.units(written[0])))
    return "".join(written[:said]).rstrip(" ,-") if said < len(written) else decoding.text


def _searched(whisper: Whisper, clip: Clip, greedy: Decoding) -> Decoding:
    """Try a beam search on a doubtful sentence. It would not help a lone word or a number."""
    is_sentence = clip.seconds >= _MAX_SHORT_S and not any(map(str.isdigit, greedy.text))
    is_doubtful = greedy.confidence < _MIN_GREEDY_CONFIDENCE and not greedy.is_invented
    if not (is_sentence and is_doubtful and whisper.config.beam_size > 1):
        return greedy
    searched = whisper.decode_again(clip, greedy, greedy.window_s, whisper.config.beam_size)
    is_worse = searched.ran_on or repeats(searched.text) or searched.confidence < greedy.confidence
    # A search can score well by stopping soon.
    return greedy if is_worse or 3 * len(searched.text) < 2 * len(greedy.text) else searched
