"""Whisper miscounts dictated digits and letters, or stops early, so such text is detected."""

import re
from collections.abc import Sequence
from typing import Literal

PIECE_S = (1.5, 3.0)
"""Whisper can count the digits in a piece of about this length."""
HINT = "Zero. Oh. One. Two. Three. Four. Five. Six. Seven. Eight. Nine."
"""Without this hint, a piece of an English number may be heard as words, or may loop."""
SPELLING_HINT = "K A T"
"""Whisper loops in letters that it joins with hyphens, but seldom if it copies these spaces."""

MIN_CHECKED_RUN = 3

DIGIT_WORDS = "zero|oh|one|two|three|four|five|six|seven|eight|nine"
_DIGIT = re.compile(rf"\d|\b(?:{DIGIT_WORDS})\b", re.IGNORECASE)
_RUN = re.compile(rf"(\d)(?:\W*\1)+|\b({DIGIT_WORDS})(?:\W+\2\b)+", re.IGNORECASE)
_FIGURES = dict(zip(DIGIT_WORDS.split("|"), "00123456789", strict=True))
_NAMED_DIGITS = re.compile(rf"\b(?:{DIGIT_WORDS})\b(?:[.,]? (?:{DIGIT_WORDS})\b)+", re.IGNORECASE)
_FIGURES_AND_OHS = re.compile(
    r"(?<![\w-])(?!O-?\d+\b)(?=[Oo-]*\d)[\dOo](?:-?[\dOo]){2,}(?![-']?\w)"
)
_SYLLABLE = re.compile(r"(?!e\b)[aeiouy]+")
_TWO_FIGURE_WORD = re.compile(r"\b(?:1\d|\d0)\b")  # such as "twelve" or "eighty"
_LONG_NAME = re.compile(r"7|seven|0|zero", re.IGNORECASE)
_SEVEN = re.compile(r"7|seven", re.IGNORECASE)
_TWO_SYLLABLES = ("0", "zero", "6", "six", "7", "seven")  # the end of "six" can pass for one
_QUANTITY = re.compile(r"[$£€%:/]")
_ROUND_NUMBER = re.compile(r"\d{1,3}(?:[,.]000)+\b")
# A digit, a spelled letter and a Chinese or Japanese character each take as long as a word.
_UNIT = re.compile(r"\d|[A-Z](?![a-z])|[\u3040-\u9fff]|[^\W\d]+")
_SPELLING = re.compile(r"(?:\b[^\W\d]\W+){5}\w?$")
_MAX_FLUENT_RUN = 5
_REPEATED_GROUP = re.compile(rf"(\d{{2,8}})\1{{{_MAX_FLUENT_RUN}}}")
_MIN_UNITS_PER_S = 0.6  # with long pauses shortened, the slowest dictation has about 1
_UNITS_PER_S = 2  # and this is a usual pace


def units(text: str) -> int:
    """Count the words, digits and spelled letters."""
    return len(_UNIT.findall(text))


def syllables(text: str) -> int:
    """Estimate the syllables of a text from its spelling."""
    return sum(len(_SYLLABLE.findall(unit)) or 1 for unit in _UNIT.findall(text.lower()))


def digits(text: str) -> list[str]:
    """Return the digits in `text`, each as it is written there."""
    return _DIGIT.findall(text)


def figures(text: str) -> str:
    """Return only the digits in `text`, as figures with spaces between them."""
    return " ".join(_FIGURES.get(each.lower(), each) for each in digits(text))


def in_figures(text: str) -> str:
    """Write two or more names of digits in a row as figures. One alone may be a word."""
    return _NAMED_DIGITS.sub(lambda run: figures(run[0]), text)


def with_zeros(text: str) -> str:
    """Whisper writes some of a number's "oh"s as letters, as in "961O". "O157" may be a name."""
    return _FIGURES_AND_OHS.sub(lambda number: number[0].upper().replace("O", "0"), text)


def is_only_digits(text: str) -> bool:
    """Whether the text is a string of digits. An amount or a time is not, nor is a lone "oh"."""
    is_amount = _QUANTITY.search(text) or re.search(r"\d[.,]\d", text)
    is_other = is_amount or text.lower().strip(" .,!?") == "oh"
    return 0 < len(digits(text)) == units(text) and not is_other


def ends_in_digit(text: str) -> bool:
    """Whether the last thing said is a digit, so that more of a number may follow."""
    return bool(digits("".join(_UNIT.findall(text)[-1:])))


def is_number(text: str) -> bool:
    """Whether the text may hold a dictated number, or the start of one."""
    return ends_in_digit(text) or len(digits(text)) >= MIN_CHECKED_RUN


def last_symbol(text: str) -> Literal["digit", "letter"] | None:
    """Return the kind of the last thing said, if it is one that is dictated."""
    if ends_in_digit(text):
        return "digit"
    return "letter" if re.search(r"(?<![\w'])[A-Za-z]\W*$", text) else None


def ends_in_spelling(text: str) -> bool:
    return bool(_SPELLING.search(text))


def longest_run(text: str) -> int:
    """Return the most times that one digit comes in a row, or 0 if none is repeated."""
    runs = _RUN.finditer(_ROUND_NUMBER.sub("", text))
    return max((len(digits(run[0])) for run in runs), default=0)


def has_long_run(text: str) -> bool:
    """Whether a digit comes six times in a row, which is more than Whisper counts reliably."""
    return longest_run(text) > _MAX_FLUENT_RUN


def has_repeated_group(text: str) -> bool:
    """Whether a group of digits comes six times in a row, as "42" may in a card's number."""
    joined = "".join(_UNIT.findall(in_figures(_ROUND_NUMBER.sub("", text))))
    return bool(_REPEATED_GROUP.search(joined))


def is_miscounted(text: str, bursts: Sequence[int]) -> bool:
    """Whether digits that were said one at a time are more or fewer than the short bursts.

    `bursts` gives the syllables of each.
    """
    written, short = len(digits(text)), sum(count <= 2 for count in bursts)
    if written > short:
        run_together = bursts.count(2) > len(_LONG_NAME.findall(text)) or written >= 2 * short
        return not (run_together or _TWO_FIGURE_WORD.search(text))
    # The other words may take short bursts too, if the long ones have no room for them.
    words = _DIGIT.sub(" ", text)
    spare = max(syllables(words), units(words)) - sum(count for count in bursts if count > 2)
    return written < short - max(spare, 0)


def has_room(text: str, bursts: Sequence[int]) -> bool:
    """Whether bursts with so many syllables are enough for the text, said a digit at a time."""
    written = in_figures(text)
    # A lone zero may have been "oh", but a number that is said with zeros has several.
    return syllables(written) + written.count("7") + max(0, written.count("0") - 1) <= sum(bursts)


def differ_only_in_digits(text: str, other: str) -> bool:
    """Whether `text` is `other` with other digits. A price or a time is not a string of digits."""
    if _QUANTITY.search(other) or digits(text) == digits(other):
        return False
    words, other_words = (_UNIT.findall(_DIGIT.sub(" ", each).lower()) for each in (text, other))
    return words == other_words


def recounted(text: str, syllables: Sequence[int]) -> str:
    """Give the one run in a text of digits the length that the bursts of speech call for.

    Digits may merge into one syllable, as in "three oh", so an unclear count changes nothing.
    """
    written, runs = digits(text), list(_RUN.finditer(text))
    if len(runs) != 1 or len(written) != units(text) or _ROUND_NUMBER.search(text):
        return text
    [run] = runs
    repeated = digits(run[0])
    if sum(syllables) - len(syllables) <= len(_SEVEN.findall(text)):
        said = len(syllables)  # each digit is a burst of its own
    elif len(repeated) < len(written):
        return text
    elif repeated[0].lower() in _TWO_SYLLABLES:
        said = min(len(written), sum(syllables))
    else:
        said = sum(syllables)
    count = len(repeated) + said - len(written)
    if count < 1 or count == len(repeated):
        return text
    return text[: run.start()] + " ".join(repeated[:1] * count) + text[run.end() :]


def stops_early(text: str, seconds: float) -> bool:
    """Whether the text is too little for so much speech, as "My number is..." can be."""
    return units(text) < _MIN_UNITS_PER_S * seconds


def cut_to_length(text: str, seconds: float) -> str:
    """Return as much of an endless dictation as is likely to have been said."""
    ends = [match.end() for match in _UNIT.finditer(text)]
    return text[: ends[: max(1, round(_UNITS_PER_S * seconds))][-1]] if ends else text
