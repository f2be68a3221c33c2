"""French has these words and stock phrases. The lists are model-written."""

from duplex.session.languages.language import Language

FRENCH = Language(
    interruption_hint="Hum hum. Stop. Ah. Attendez. Oui. Non. D'accord.",
    stop_words=(
        *("stop", "non", "arrête", "arrêtez", "attends", "attendez", "pause", "silence", "assez"),
        *("suffit", "annule", "annulez", "pardon", "un instant", "un moment"),
    ),
    backchannels=(
        *("oui", "ouais", "d'accord", "ok", "okay", "bien", "très bien", "bon", "ah bon"),
        *("je vois", "voilà", "c'est ça", "exactement", "tout à fait", "bien sûr", "super"),
        *("parfait", "entendu", "hum"),
        # What recognisers write down for a noise.
        *("merci", "merci beaucoup", "merci d'avoir regardé", "au revoir", "et"),
    ),
    answers=(
        *("oui", "ouais", "si", "non", "d'accord", "ok", "okay", "bien sûr", "volontiers"),
        *("exactement", "c'est ça", "parfait", "très bien", "entendu", "s'il vous plaît"),
        *("s'il te plaît", "merci", "répétez"),
    ),
    requests=(
        *("dis-moi", "dites-moi", "dites oui"),
        *("confirmez", "de confirmer", "veuillez confirmer"),
    ),
    or_words=("ou",),
    greetings=("bonjour", "bonsoir", "salut"),
    dangling_words=(
        *("le", "la", "les", "un", "une", "des", "du", "mon", "ma", "mes", "ton", "ta", "votre"),
        *("vos", "notre", "ce", "cette", "très", "et", "ou", "mais", "donc", "car", "que", "qui"),
        *("quand", "comme", "de", "à", "au", "aux", "en", "dans", "sur", "pour", "par", "avec"),
        *("sans", "chez", "est", "sont", "suis", "c'est", "je", "j'ai", "voudrais", "euh", "ben"),
    ),
    digit_words=("zéro", "un", "deux", "trois", "quatre", "cinq", "six", "sept", "huit", "neuf"),
    number_words=(
        *("dix", "onze", "douze", "treize", "quatorze", "quinze", "seize", "vingt", "vingts"),
        *("trente", "quarante", "cinquante", "soixante", "septante", "nonante", "cent", "mille"),
    ),
    apology="Désolé, il y a eu un problème. Pourriez-vous répéter ?",
    holding_phrase="Un instant, s'il vous plaît.",
    silence_note="(L'utilisateur n'a rien dit depuis un moment.)",
)
