"""Portuguese has these words and stock phrases. The lists are model-written."""

from duplex.session.languages.language import Language

PORTUGUESE = Language(
    interruption_hint="Aham. Para. Uhum. Espera. Sim. Não. Tá.",
    stop_words=(
        *("não", "para", "pára", "pare", "espera", "espere", "peraí", "calma", "chega", "basta"),
        *("momento", "silêncio", "cancela", "cancelar", "stop"),
    ),
    backchannels=(
        *("sim", "é", "tá", "tá bom", "está bem", "tá bem", "aham", "uhum", "hum", "certo"),
        *("claro", "ok", "okay", "entendi", "sei", "pois", "pois é", "isso", "exato", "legal"),
        *("beleza", "ótimo", "nossa"),
        # What recognisers write down for a noise.
        *("obrigado", "obrigada", "obrigado por assistir", "tchau", "e aí", "e"),
    ),
    answers=(
        *("sim", "não", "é", "tá", "tá bom", "está bem", "pode", "pode ser", "quero", "isso"),
        *("certo", "claro", "ok", "okay", "exato", "correto", "perfeito", "por favor"),
        *("obrigado", "obrigada", "repita"),
    ),
    requests=("diga", "me diz", "diz-me", "me avise", "avise-me", "confirme"),
    or_words=("ou",),
    greetings=("oi", "olá", "bom dia", "boa tarde", "boa noite"),
    dangling_words=(
        *("o", "a", "os", "as", "um", "uma", "meu", "minha", "seu", "sua", "nosso", "e", "ou"),
        *("mas", "porque", "que", "se", "quando", "como", "de", "do", "da", "dos", "das", "em"),
        *("no", "na", "ao", "à", "com", "sem", "por", "pelo", "pela", "para", "pra", "sobre", "é"),
        *("são", "eu", "tenho", "queria", "gostaria", "tipo", "hã"),
    ),
    digit_words=(
        *("zero", "um", "uma", "dois", "duas", "três", "quatro", "cinco", "seis", "meia", "sete"),
        *("oito", "nove"),
    ),
    number_words=(
        *("dez", "onze", "doze", "treze", "catorze", "quatorze", "quinze", "dezesseis"),
        *("dezessete", "dezoito", "dezenove", "vinte", "trinta", "quarenta", "cinquenta"),
        *("sessenta", "setenta", "oitenta", "noventa", "cem", "mil"),
    ),
    apology="Desculpe, ocorreu um erro. Pode repetir?",
    holding_phrase="Um momento, por favor.",
    silence_note="(O usuário não diz nada há algum tempo.)",
)
