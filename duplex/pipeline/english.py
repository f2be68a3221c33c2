"""The word lists of turn-taking. A config replaces them."""

INTERRUPTION_HINT = "Mm-hmm. Stop. Uh-huh. Wait. Yeah. No. Okay."

# One of these at the start of speech ends a reply.
STOP_WORDS = ("stop", "no", "nope", "wait", "hold", "hang", "pause", "quiet", "enough", "cancel")

BACKCHANNELS = (
    # What a listener says to mean "go on". Hums are recognised by their spelling.
    *("yeah", "yes", "yep", "yup", "okay", "ok", "right", "all right", "alright", "sure", "true"),
    *("i see", "i know", "got it", "wow", "cool", "nice", "great", "good", "really", "exactly"),
    # What recognisers write down for a noise.
    *("you", "thank you", "thanks", "thanks for watching", "bye", "so", "the", "i", "i'm"),
)

# A sentence that stops at one of these has more to come.
DANGLING_WORDS = (
    *("a", "an", "the", "my", "your", "our", "their", "his", "its", "some", "any", "very"),
    *("and", "or", "but", "so", "because", "if", "when", "while", "than", "whether", "which"),
    *("of", "to", "for", "with", "from", "in", "on", "at", "by", "about", "into", "as", "like"),
    *("is", "are", "was", "were", "am", "be", "have", "has", "had", "will", "would", "could"),
    *("should", "can", "i", "i'm", "i'd", "we", "they", "he", "she", "um", "uh", "er"),
)
