"""Spanish has these words and stock phrases. The lists are model-written."""

from duplex.session.languages.language import Language

SPANISH = Language(
    interruption_hint="Ajá. Para. Mmm. Espera. Sí. No. Vale.",
    stop_words=(
        *("no", "para", "pare", "alto", "basta", "espera", "espere", "espérate", "detente"),
        *("deténgase", "momento", "silencio", "cállate", "cancela", "cancelar", "perdón", "stop"),
    ),
    backchannels=(
        *("sí", "si", "ya", "vale", "ajá", "aja", "ujú", "claro", "bueno", "bien", "muy bien"),
        *("ok", "okay", "de acuerdo", "entiendo", "ya veo", "exacto", "cierto", "perfecto"),
        *("genial", "vaya", "dale"),
        # What recognisers write down for a noise.
        *("gracias", "muchas gracias", "gracias por ver", "gracias por ver el video", "suscríbete"),
        *("adiós", "y"),
    ),
    answers=(
        *("sí", "si", "no", "vale", "claro", "bueno", "bien", "ok", "okay", "de acuerdo", "dale"),
        *("correcto", "exacto", "perfecto", "por favor", "por supuesto", "gracias", "repita"),
    ),
    requests=("dime", "dígame", "avísame", "avíseme", "confírmame", "confírmeme", "diga sí"),
    or_words=("o", "u"),
    greetings=("hola", "buenas", "buenos días", "buenas tardes", "buenas noches"),
    dangling_words=(
        *("el", "la", "los", "las", "un", "una", "unos", "unas", "mi", "mis", "tu", "tus", "su"),
        *("sus", "nuestro", "nuestra", "muy", "y", "e", "o", "u", "pero", "porque", "que"),
        *("cuando", "aunque", "como", "de", "del", "a", "al", "en", "con", "sin", "por", "para"),
        *("sobre", "desde", "hasta", "entre", "es", "son", "soy", "tengo", "quiero", "quisiera"),
        *("necesito", "me", "se", "eh", "em", "este", "pues"),
    ),
    digit_words=("cero", "uno", "dos", "tres", "cuatro", "cinco", "seis", "siete", "ocho", "nueve"),
    number_words=(
        *("diez", "once", "doce", "trece", "catorce", "quince", "dieciséis", "diecisiete"),
        *("dieciocho", "diecinueve", "veinte", "treinta", "cuarenta", "cincuenta", "sesenta"),
        *("setenta", "ochenta", "noventa", "cien", "mil"),
    ),
    apology="Lo siento, algo ha fallado. ¿Podría repetirlo?",
    holding_phrase="Un momento, por favor.",
    silence_note="(El usuario lleva un rato sin decir nada.)",
)
