"""The text that represents an entity to an encoder."""

from collections.abc import Sequence

import pyarrow.compute as pc

from kgc_ray.graph.vocabulary import Vocabulary

# Three or more letters that adjoin no digit, or any non-ASCII character.
_WORD_PATTERN = r"(^|[^\pL\pN])\pL{3,}($|[^\pL\pN])|[^\x00-\x7f]"
_MIN_FRACTION_WITH_WORDS = 0.2  # lower bound of the entries with a word, for a vocabulary to count as text


def format_entity_texts(names: Sequence[str], descriptions: Sequence[str]) -> list[str]:
    """Return "name: description" for each entity, or only the description if it starts with the name."""
    return [
        description if description.startswith(f"{name} ") else ": ".join(filter(None, (name, description)))
        for name, description in zip(names, descriptions, strict=True)
    ]


def has_natural_language(vocabulary: Vocabulary) -> bool:
    """Return whether the names or descriptions of `vocabulary` contain words, not only codes like Q42 or 00260881."""
    name_has_word = pc.match_substring_regex(vocabulary.table["name"], _WORD_PATTERN)
    description_has_word = pc.match_substring_regex(vocabulary.table["description"], _WORD_PATTERN)
    return bool(pc.mean(pc.or_(name_has_word, description_has_word)).as_py() >= _MIN_FRACTION_WITH_WORDS)
