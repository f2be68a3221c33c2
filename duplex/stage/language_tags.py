"""Languages are named by BCP 47 tags, such as "de", "es-419" and "zh-Hant-TW"."""

import re
from collections.abc import Collection

TAG_PATTERN = r"[A-Za-z]{2,3}([-_][A-Za-z0-9]{1,8}){0,8}"

_TAG = re.compile(TAG_PATTERN)
_ISO_639_1 = re.compile(
    r"aa|ab|ae|af|ak|am|an|ar|as|av|ay|az|ba|be|bg|bh|bi|bm|bn|bo|br|bs|ca|ce|ch|co|cr|cs|cu"
    r"|cv|cy|da|de|dv|dz|ee|el|en|eo|es|et|eu|fa|ff|fi|fj|fo|fr|fy|ga|gd|gl|gn|gu|gv|ha|he|hi"
    r"|ho|hr|ht|hu|hy|hz|ia|id|ie|ig|ii|ik|io|is|it|iu|ja|jv|ka|kg|ki|kj|kk|kl|km|kn|ko|kr|ks"
    r"|ku|kv|kw|ky|la|lb|lg|li|ln|lo|lt|lu|lv|mg|mh|mi|mk|ml|mn|mr|ms|mt|my|na|nb|nd|ne|ng|nl"
    r"|nn|no|nr|nv|ny|oc|oj|om|or|os|pa|pi|pl|ps|pt|qu|rm|rn|ro|ru|rw|sa|sc|sd|se|sg|sh|si|sk"
    r"|sl|sm|sn|so|sq|sr|ss|st|su|sv|sw|ta|te|tg|th|ti|tk|tl|tn|to|tr|ts|tt|tw|ty|ug|uk|ur|uz"
    r"|ve|vi|vo|wa|wo|xh|yi|yo|za|zh|zu"
)
# There are thousands of three-letter codes, so only those that name no language are refused.
_RESERVED = re.compile(r"und|mul|mis|zxx|q[a-t][a-z]")
_SYNONYMS = {
    "eng": "en",
    "spa": "es",
    "deu": "de",
    "ger": "de",
    "fra": "fr",
    "fre": "fr",
    "por": "pt",
    "zho": "zh",
    "chi": "zh",
    "cmn": "zh",
    "nb": "no",
    "fil": "tl",
    "iw": "he",
    "in": "id",
    "ji": "yi",
    "jw": "jv",
}


def code_of(tag: str) -> str:
    """Return the language alone, without its script or region: "pt" for "pt_BR"."""
    code = tag.replace("_", "-").partition("-")[0].lower()
    return _SYNONYMS.get(code, code)


def is_language(tag: str) -> bool:
    if not _TAG.fullmatch(tag):
        return False
    code = code_of(tag)
    return bool(_ISO_639_1.fullmatch(code)) if len(code) == 2 else not _RESERVED.fullmatch(code)


def is_same_tag(one: str, other: str) -> bool:
    return one.replace("_", "-").lower() == other.replace("_", "-").lower()


def check_tag(tag: str, key: str, heard: Collection[str] = ()) -> None:
    """Raises `ValueError`, which names `key`. `heard` has the recogniser's codes, if known."""
    if not is_language(tag):
        raise ValueError(
            f'{key}: "{tag[:40]}" is not a language; give a BCP 47 tag such as "de" or "es-419"'
        )
    if heard and code_of(tag) not in heard:
        raise ValueError(f'{key}: the recogniser does not know "{tag}", only {" ".join(heard)}')
