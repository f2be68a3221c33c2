"""A sound label, such as "(coughs)", is what a recogniser writes for a sound with no words."""

import re

# An asterisk with a space on its inner side is a key or a product, as in "press * then 2 *".
_ENCLOSED = re.compile(r"\[[^\]]*\]|\([^)]*\)|\*(?!\s)[^*]*(?<!\s)\*")
# These stems take only the endings of a verb or a noun: "cry" finds "crying", but not "Crystal".
_SOUND = re.compile(
    r"\b(?:blank|silen(?:t|ce)|no (?:audio|sound|speech)|inaudible|unintelligible|indistinct"
    r"|crosstalk|foreign|non.english|speak(?:s|ing)|mumbl|murmur|whisper|chatter|paus|nois|sound"
    r"|static|music|laugh|laughter|chuckl|giggl|cough|sneez|sniff|sniffl|snor|snort|throat|sigh"
    r"|gasp|groan|grunt|yawn|breath|exhal|inhal|humm?|cry|cri|sobb?|scream|shout|whistl|applau[sd]"
    r"|clapp?|cheer|beep|bleep|buzz|buzzer|ring(?:s|ing)|doorbell|chim|click|knock|bang|thud"
    r"|slamm?|footstep|typing|rustl|bark|chirp|sing(?:s|ing)|siren|gunshot"
    r"|explosion|musik|musique|música|lach(?:t|en)|gelächter|huste[nt]|risa|riso|rire|aplauso|tos"
    r"|tosse|risada|sil[eê]ncio|applaudissement|toux|ruido|ruído|bruit)(?:e|e?s|ed|ing|ly)?\b"
    # A thing names a sound only as the last word or with a verb: "door opens", not "door code".
    r"|\b(?:door|bell|wind|engine)s?(?:$| (?:\w+(?:s|ing|ed)|shut)\b)"
    r"|音乐|音樂|笑|掌声|掌聲|咳",
    re.IGNORECASE,
)
_MAX_LABEL_WORDS = 4
_ASIDE = re.compile(r" in (?:the )?(?:background|distance)| \w+ly$|\.$", re.IGNORECASE)
# A label is a caption, which has none of the small words of speech.
_SPOKEN = re.compile(
    r"\d|[?!]|\b(?:i|me|my|you|your|we|our|it|is|are|was|the|that|this|for|or|not|please|yes|okay"
    r"|no(?! audio| sound| speech))\b",
    re.IGNORECASE,
)
_ACTION = re.compile(r"^\w+s throat$|(?:s|ing|shut)$", re.IGNORECASE)
_LAUGHTER = re.compile(
    r"\W*(?:(?:h[ae]h?\W*+){2,}|(?:heh|(?:ja){3,}|哇?[哈呵]{2,})\W*)", re.IGNORECASE
)


def split_labels(text: str) -> tuple[str, str]:
    """Return the words of `text`, and the names of sounds that were among them.

    Other brackets stay, as in "(415) 555-0132" and "401(k)".
    """
    labels = []

    def take(match: re.Match[str]) -> str:
        if not _is_label(match[0], is_alone=match[0] == text.strip()):
            return match[0]
        labels.append(match[0])
        return " "

    words = " ".join(_ENCLOSED.sub(take, text).replace("♪", " ").split())
    if _LAUGHTER.fullmatch(words) or not any(map(str.isalnum, words)):
        return "", text.strip()
    return words, " ".join(labels)


def _is_label(enclosed: str, *, is_alone: bool) -> bool:
    inside = _ASIDE.sub("", enclosed[1:-1].replace("_", " ").strip())
    parts = re.split(r" and |, ", inside)
    return not _SPOKEN.search(inside) and all(
        _is_caption(part) if is_alone else _is_sure_label(part, enclosed[0]) for part in parts
    )


def _is_caption(text: str) -> bool:
    """With no other words, "(water splashes)" names a sound too, but "[John Smith]" does not."""
    is_name = text.istitle() and not text.endswith("ing")
    return bool(_SOUND.search(text)) or (len(text) > 3 and not is_name)


def _is_sure_label(text: str, bracket: str) -> bool:
    """Among words, "(dog barks)" is one, but not "(sore throat)", "(music lessons)" or "*pause*".

    A label that is left there does less harm than a word that is lost.
    """
    sounds, count = [*_SOUND.finditer(text)], len(text.split())
    if not sounds or count > _MAX_LABEL_WORDS:
        return False
    is_action = (count == 1 and bracket == "(") or bool(_ACTION.search(text))
    return bracket == "[" or (is_action and sounds[-1].end() == len(text))
