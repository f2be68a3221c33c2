"""A model with random weights needs a tokenizer of the right size, which is made up here."""

import itertools
import string
from collections.abc import Sequence

from tokenizers import Tokenizer, decoders, models, pre_tokenizers


def stand_in_tokenizer(size: int, special: Sequence[str]) -> Tokenizer:
    """It reads a byte at a time, and writes made-up words. The `special` tokens come last."""
    words = (f"Ġ{''.join(each)}" for each in itertools.product(string.ascii_lowercase, repeat=4))
    pieces = itertools.chain(sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    vocabulary = dict(zip(pieces, range(size - len(special)), strict=False))
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    return tokenizer
