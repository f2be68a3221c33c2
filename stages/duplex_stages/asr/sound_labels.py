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
    r"|slamm?|footstep|typing|rustl|bark|chirp|sing(?:s|ing)|siren|horn|gunshot"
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
    r"\d|[?!]|\b(?:i|me|my|you|your|we|our|it|is|are|was|that|this|for|or|not|please|yes|okay"
    r"|no(?! audi| sound| speech))\b",
    re.IGNORECASE,
)
_ACTION = re.compile(r"^\w+s (?:\w+ )?throat$|(?:s|ing|shut)$", re.IGNORECASE)
_LAUGHTER = re.compile(
    r"\W*(?:(?:h[ae]h?\W*+){2,}|(?:heh|(?:ja){3,}|哇?[哈呵]{2,})\W*)", re.IGNORECASE
)


def split_labels(text: str) -> tuple[str, str]:
    """Return the words of `text`, and the names of sounds that were among them.

    Other brackets stay, as in "(415) 555-0132" and "401(k)".
    """
    labels = []
    is_alone = not any(map(str.isalnum, _ENCLOSED.sub("", text)))

    def take(match: re.Match[str]) -> str:
        if not _is_label(match, is_alone=is_alone):
            return match[0]
        labels.append(match[0])
        return " "

    words = " ".join(_ENCLOSED.sub(take, text).replace("♪", " ").split())
    if _LAUGHTER.fullmatch(words) or not any(map(str.isalnum, words)):
        return "", text.strip()
    return words, " ".join(labels)


def _is_label(enclosed: re.Match[str], *, is_alone: bool) -> bool:
    inside = _ASIDE.sub("", enclosed[0][1:-1].replace("_", " ").strip())
    if _SPOKEN.search(inside):
        return False
    if is_alone:  # then "(water splashes)" names a sound too, but "[John Smith]" does not
        is_name = inside.istitle() and " " in inside and not inside.endswith("ing")
        return bool(_SOUND.search(inside)) or (len(inside) > 3 and not is_name)
    # A caller's aside follows what it is about, so it does not open the text.
    is_set_off = enclosed[0].startswith("[") or not enclosed.start()
    return all(_is_sure_label(part, is_set_off=is_set_off) for part in inside.split(" and "))


def _is_sure_label(text: str, *, is_set_off: bool) -> bool:
    """Among words, "(dog barks)" is one, but not "(sore throat)", "(music lessons)" or "*pause*".

    A label that is left there does less harm than a word that is lost.
    """
    sounds, words = [*_SOUND.finditer(text)], text.lower().split()
    if not sounds or len(words) > _MAX_LABEL_WORDS or words[0] == "the":
        return False
    is_action = (len(words) == 1 and words != ["pause"]) or bool(_ACTION.search(text))
    return is_set_off or (is_action and sounds[-1].end() == len(text))
