"""Qwen's speech models are published with a vocabulary and merges, but no tokenizer.json."""

import json

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from duplex_stages.hub import ModelFiles

_PIECES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def load_tokenizer(files: ModelFiles) -> Tokenizer:
    """Read tokenizer.json, which transformers 5 saves in their place, or else build Qwen2's."""
    if files.find("tokenizer.json"):
        with files.reading("tokenizer.json") as path:
            return Tokenizer.from_file(str(path))
    with files.reading("vocab.json") as path:
        vocabulary = json.loads(path.read_bytes())
    with files.reading("merges.txt") as path:
        lines = path.read_text("utf-8").removesuffix("\n").split("\n")
        pairs = (line.split() for line in lines if not line.startswith("#version"))
        tokenizer = byte_pair_tokenizer(vocabulary, [(first, second) for first, second in pairs])
    with files.reading("tokenizer_config.json") as path:
        added = json.loads(path.read_bytes()).get("added_tokens_decoder", {})
        for number in sorted(added, key=int):
            text, is_special = added[number]["content"], added[number].get("special", False)
            tokenizer.add_tokens([AddedToken(text, special=is_special, normalized=False)])
            if tokenizer.token_to_id(text) != int(number):
                raise ValueError(f"{text} cannot have the id {number}")
    return tokenizer


def byte_pair_tokenizer(vocabulary: dict[str, int], merges: list[tuple[str, str]]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_PIECES), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
