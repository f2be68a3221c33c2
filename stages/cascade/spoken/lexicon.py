"""The lexicon holds the config's own spoken forms for words and phrases."""

from collections.abc import Mapping


def check_lexicon(entries: Mapping[str, object]) -> None:
    """Raise `ValueError`, naming the entry, unless each has a written and a spoken form."""
    for written, spoken in entries.items():
        if not (isinstance(spoken, str) and spoken.strip()):
            raise ValueError(f'lexicon entry "{written}" needs the words to say, as a string')
