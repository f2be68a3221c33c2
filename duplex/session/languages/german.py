"""German has these words and stock phrases. The lists are model-written."""

from duplex.session.languages.language import Language

GERMAN = Language(
    interruption_hint="Mhm. Stopp. Aha. Warte. Ja. Nein. Okay.",
    stop_words=(
        *("stopp", "stop", "halt", "nein", "nee", "warte", "warten", "moment", "augenblick"),
        *("pause", "ruhe", "genug", "abbrechen", "hör auf", "hören sie auf"),
    ),
    backchannels=(
        *("ja", "jaja", "jo", "aha", "ach so", "achso", "okay", "ok", "genau", "gut", "sehr gut"),
        *("klar", "alles klar", "richtig", "stimmt", "verstehe", "ich verstehe", "super", "prima"),
        *("toll", "echt"),
        # What recognisers write down for a noise.
        *("danke", "vielen dank", "danke schön", "tschüss", "bis zum nächsten mal", "so", "und"),
    ),
    answers=(
        *("ja", "jo", "jawohl", "doch", "nein", "nee", "gern", "gerne", "okay", "ok", "klar"),
        *("genau", "gut", "richtig", "stimmt", "passt", "natürlich", "in ordnung", "einverstanden"),
        *("bitte", "danke", "wie bitte", "wiederholen"),
    ),
    requests=("sag mir", "sagen sie", "mir bescheid", "bestätige bitte", "bestätigen sie"),
    or_words=("oder",),
    greetings=("hallo", "hi", "guten tag", "guten morgen", "guten abend", "grüß gott", "moin"),
    dangling_words=(
        *("der", "die", "den", "dem", "des", "eine", "einen", "einem", "einer", "mein", "meine"),
        *("meinen", "meinem", "meiner", "ihre", "unsere", "sehr", "und", "oder", "aber", "weil"),
        *("dass", "wenn", "ob", "als", "sondern", "von", "vom", "zum", "zur", "für", "in", "im"),
        *("am", "bei", "beim", "über", "ohne", "gegen", "ist", "sind", "lautet", "ich", "wir"),
        *("möchte", "äh", "ähm", "also"),
    ),
    digit_words=(
        *("null", "eins", "zwei", "zwo", "drei", "vier", "fünf", "sechs", "sieben", "acht", "neun"),
    ),
    number_words=(
        *("zehn", "elf", "zwölf", "dreizehn", "vierzehn", "fünfzehn", "sechzehn", "siebzehn"),
        *("achtzehn", "neunzehn", "zwanzig", "dreißig", "vierzig", "fünfzig", "sechzig"),
        *("siebzig", "achtzig", "neunzig", "hundert", "tausend"),
    ),
    apology="Entschuldigung, da ist etwas schiefgegangen. Könnten Sie das wiederholen?",
    holding_phrase="Einen Moment, bitte.",
    silence_note="(Der Nutzer hat seit einer Weile nichts gesagt.)",
)
