"""A language detector is often wrong, so its verdict is weighed against the language expected."""

from collections.abc import Mapping
from typing import NamedTuple

from duplex.stage.language_tags import code_of, is_language
from duplex.stage.payloads import LISTEN_RATE_HZ

ENGLISH = "en"
# With the sound before the onset, a phrase is up to 2 s long, and a word or two up to 1.25 s.
_MAX_PHRASE_SAMPLES = 2 * LISTEN_RATE_HZ
_MAX_WORD_SAMPLES = 5 * LISTEN_RATE_HZ // 4
# Another language must be this many times as likely as the expected one. Accented English, and
# any single word, is often a few times as likely to be something else.
_MIN_ODDS, _MIN_PHRASE_ODDS, _MIN_WORD_ODDS = 10, 30, 100
_LATIN = "la"  # Whisper takes much accented speech for it
# A Whisper endpoint gives the language by its English name.
_NAMES = (
    "af:afrikaans,am:amharic,ar:arabic,as:assamese,az:azerbaijani,ba:bashkir,be:belarusian,"
    "bg:bulgarian,bn:bengali,bo:tibetan,br:breton,bs:bosnian,ca:catalan,cs:czech,cy:welsh,"
    "da:danish,de:german,el:greek,en:english,es:spanish,et:estonian,eu:basque,fa:persian,"
    "fi:finnish,fo:faroese,fr:french,gl:galician,gu:gujarati,ha:hausa,haw:hawaiian,he:hebrew,"
    "hi:hindi,hr:croatian,ht:haitian creole,hu:hungarian,hy:armenian,id:indonesian,is:icelandic,"
    "it:italian,ja:japanese,jw:javanese,ka:georgian,kk:kazakh,km:khmer,kn:kannada,ko:korean,"
    "la:latin,lb:luxembourgish,ln:lingala,lo:lao,lt:lithuanian,lv:latvian,mg:malagasy,mi:maori,"
    "mk:macedonian,ml:malayalam,mn:mongolian,mr:marathi,ms:malay,mt:maltese,my:myanmar,ne:nepali,"
    "nl:dutch,nn:nynorsk,no:norwegian,oc:occitan,pa:punjabi,pl:polish,ps:pashto,pt:portuguese,"
    "ro:romanian,ru:russian,sa:sanskrit,sd:sindhi,si:sinhala,sk:slovak,sl:slovenian,sn:shona,"
    "so:somali,sq:albanian,sr:serbian,su:sundanese,sv:swedish,sw:swahili,ta:tamil,te:telugu,"
    "tg:tajik,th:thai,tk:turkmen,tl:tagalog,tr:turkish,tt:tatar,uk:ukrainian,ur:urdu,uz:uzbek,"
    "vi:vietnamese,yi:yiddish,yo:yoruba,yue:cantonese,zh:chinese"
)
_CODES = {name: code for code, name in (each.split(":") for each in _NAMES.split(","))}
WHISPER_LANGUAGES = tuple(map(code_of, _CODES.values()))


def language_code(tag: str) -> str:
    """Return the language of a tag such as "pt-BR". Whisper has its own code for Javanese."""
    return "jw" if (code := code_of(tag)) == "jv" else code


def language_named(name: str) -> str | None:
    """Return the code of a language that an endpoint gives by its code or its English name."""
    name = name.lower()
    return _CODES.get(name) or (language_code(name) if is_language(name) else None)


class LanguagePrior(NamedTuple):
    """A `LanguagePrior` is what is known of an utterance's language before it is heard."""

    allowed: tuple[str, ...] = ()
    """An empty tuple allows every language."""
    last: str | None = None

    @property
    def expected(self) -> str:
        if self.last and (self.last in self.allowed or not self.allowed):
            return self.last
        return self.allowed[0] if self.allowed else ENGLISH

    def may_change(self, samples: int) -> bool:
        """Whether this many samples of speech could overturn the expected language."""
        is_settled = self.last == self.expected and samples < _MAX_WORD_SAMPLES
        return len(self.allowed) != 1 and not is_settled

    def likeliest(self, probabilities: Mapping[str, float]) -> str:
        """Return the allowed language to which a detector gives the highest probability."""
        candidates = self.allowed or [each for each in probabilities if each != _LATIN]
        return max(candidates, key=probabilities.__getitem__)

    def choose(self, probabilities: Mapping[str, float], samples: int) -> str:
        """Return the language of this many samples, given a detector's probability for each."""
        best, odds = self.likeliest(probabilities), min_odds(samples)
        return best if probabilities[best] >= odds * probabilities[self.expected] else self.expected


def min_odds(samples: int) -> int:
    """Return the odds at which this many samples overturn the expected language."""
    if samples < _MAX_WORD_SAMPLES:
        return _MIN_WORD_ODDS
    return _MIN_PHRASE_ODDS if samples < _MAX_PHRASE_SAMPLES else _MIN_ODDS
