"""English has these words and stock phrases. The lists are model-written."""

from duplex.session.languages.language import Language

ENGLISH = Language(
    interruption_hint="Mm-hmm. Stop. Uh-huh. Wait. Yeah. No. Okay.",
    spelling_hint="K. A. T. Mm-hmm. Stop. R. L. Uh-huh. Wait. Yeah. No. Okay. E. N.",
    stop_words=("stop", "no", "nope", "wait", "hold", "hang", "pause", "quiet", "enough", "cancel"),
    backchannels=(
        *("yeah", "yes", "yep", "yup", "okay", "ok", "right", "all right", "alright", "sure"),
        *("true", "i see", "i know", "got it", "wow", "cool", "nice", "great", "good"),
        *("really", "exactly"),
        # What recognisers write down for a noise.
        *("you", "thank you", "thanks", "thanks for watching", "bye", "so", "the", "i", "i'm"),
        "ahem",
        "i c",  # "I see", when the hint has letters
    ),
    answers=(
        *("yes", "yeah", "yep", "yup", "sure", "okay", "ok", "all right", "alright", "right"),
        *("please", "correct", "exactly", "fine", "good", "great", "no", "nope"),
        *("thanks", "thank you", "repeat", "repeat that", "pardon"),
        *("uh-huh", "oh huh", "mm-hmm", "mhm", "mhmm"),
    ),
    requests=(
        *("tell me", "let me know", "let us know", "please confirm", "please say", "just say"),
        *("say yes", "say okay", "answer yes", "reply yes", "yes or no"),
        *("if you like", "if you'd like", "if you want", "if that suits", "if that works"),
    ),
    or_words=("or",),
    greetings=("hi", "hello", "hey", "hi there", "good morning", "good afternoon", "good evening"),
    dangling_words=(
        *("a", "an", "the", "my", "your", "our", "their", "his", "its", "some", "any", "very"),
        *("and", "or", "but", "so", "because", "if", "when", "while", "than", "whether", "which"),
        *("of", "to", "for", "with", "from", "in", "on", "at", "by", "about", "into", "as", "like"),
        *("is", "are", "was", "were", "am", "be", "have", "has", "had", "will", "would", "could"),
        *("should", "can", "i", "i'm", "i'd", "we", "they", "he", "she", "um", "uh", "er"),
    ),
    digit_words=(
        *("zero", "oh", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"),
    ),
    number_words=(
        *("ten", "eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen"),
        *("eighteen", "nineteen", "twenty", "thirty", "forty", "fifty", "sixty", "seventy"),
        *("eighty", "ninety", "hundred", "thousand"),
    ),
    apology="Sorry, something went wrong. Could you say that again?",
    holding_phrase="One moment, please.",
    silence_note="(The user has said nothing for a while.)",
)
