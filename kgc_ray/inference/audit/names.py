"""Compares the names of two entities. A weight is a log likelihood ratio in favour of their being one entity."""

import re
from collections import Counter
from math import log

from rapidfuzz.distance import OSA

from kgc_ray.inference.audit.attributes import split_words

_SYMBOLS = re.compile(r"[+#]+|(?<=\w)-$")  # as in C++, C# and A-; other punctuation distinguishes no names
_DIGITS = re.compile(r"\d+")
_IDENTIFIER = re.compile(r".|x{0,3}(?:ix|iv|v?i{0,3})|.*\d.*")  # a letter, a Roman numeral or a code
_IGNORED_WORDS = frozenset({"the", "an", "and", "of", "inc", "ltd", "llc", "corp", "co", "gmbh", "plc"})
_SAME_WEIGHT = 5.5
_TYPO_WEIGHT = 5.0  # of one edit in a long name
_EDIT_PENALTY = 1.5  # for each further edit, and for one in a word's first letter
_SHORT_NAME_PENALTY = 0.5  # for each character under `_LONG_NAME_LENGTH`
_LONG_NAME_LENGTH = 10
_MAX_EDITS = 3
_CHARACTERS_PER_EDIT = 4  # approximate minimum, in the words that differ
_COMMON_WORD_PENALTY = 2.5  # if both spellings occur in other names too, as "king" and "ring" may
_ABBREVIATION_WEIGHT = 2.5
_SUBSET_WEIGHT = 2.0  # times the fraction of the words that both names have
_DIFFERENT_WEIGHT = -3.0
_IDENTIFIER_WEIGHT = -8.0
_EXPECTED_NAMESAKE_FRACTION = 0.02  # of entities; where more share a name, an equal name is weaker evidence


class NameComparer:
    """Compares names by their words, given how common each word and name is in the graph.

    Attributes:
        words: The normalized words of each name.
    """

    def __init__(self, names: list[str]) -> None:
        self.words = [_normalize_name(name) for name in names]
        self._word_counts = Counter(word for words in self.words for word in set(words))
        self._name_counts = Counter("".join(words) for words in self.words)
        namesake_fraction = 1 - len(self._name_counts) / len(names)
        self._namesake_penalty = log(max(namesake_fraction / _EXPECTED_NAMESAKE_FRACTION, 1)) / 2

    def compare_names(self, first: int, second: int) -> tuple[float, str]:
        """Return the weight of the names of two entities, and a sentence that explains it."""
        words, other_words = self.words[first], self.words[second]
        name, other_name = "".join(words), "".join(other_words)
        if _list_numbers(words) != _list_numbers(other_words):
            return _IDENTIFIER_WEIGHT, "The names have different numbers."
        if name == other_name:
            weight = _SAME_WEIGHT - self._namesake_penalty - log(self._name_counts[name] - 1)
            return weight, "The names are equal, apart from case, punctuation and articles."
        extra, other_extra = list(Counter(words) - Counter(other_words)), list(Counter(other_words) - Counter(words))
        if not extra and not other_extra:
            return _SAME_WEIGHT - _EDIT_PENALTY, "The names have the same words in another order."
        if _is_abbreviation(words, other_words) or _is_abbreviation(other_words, words):
            return _ABBREVIATION_WEIGHT, "One name abbreviates the other."
        if all(map(_IDENTIFIER.fullmatch, extra + other_extra)):
            return _IDENTIFIER_WEIGHT, "The names differ in a letter, numeral or code."
        edit_count = OSA.distance(name, other_name, score_cutoff=_MAX_EDITS)
        differing_length = max(len("".join(extra)), len("".join(other_extra)))
        if (
            extra
            and other_extra
            and edit_count <= min(max(round(differing_length / _CHARACTERS_PER_EDIT), 1), _MAX_EDITS)
        ):
            weight = _TYPO_WEIGHT - _EDIT_PENALTY * (edit_count - 1 + (extra[0][0] != other_extra[0][0]))
            weight -= _SHORT_NAME_PENALTY * max(_LONG_NAME_LENGTH - max(len(name), len(other_name)), 0)
            weight -= _COMMON_WORD_PENALTY * all(self._word_counts[word] > 1 for word in extra + other_extra)
            return weight, f"The names differ by {edit_count} character edit(s)."
        if not extra or not other_extra:
            lengths = len(words), len(other_words)
            return _SUBSET_WEIGHT * min(lengths) / max(lengths), "One name has every word of the other."
        return _DIFFERENT_WEIGHT, "The names differ."


def _normalize_name(name: str) -> list[str]:
    words = split_words(re.sub(r"['\u2019]", "", name)) + _SYMBOLS.findall(name)
    return [word for word in words if word not in _IGNORED_WORDS] or words or [name]


def _list_numbers(words: list[str]) -> list[str]:
    return [digits.lstrip("0") for digits in _DIGITS.findall(" ".join(words))]


def _is_abbreviation(short: list[str], full: list[str]) -> bool:
    """Whether `short` is the acronym of `full`, or `full` with initials in place of words before the last."""
    if len(full) < 2:
        return False
    if "".join(short) == "".join(word[0] for word in full):
        return len(full) > 2
    return (
        len(short) == len(full)
        and short[-1] == full[-1]
        and all(word in (other, other[0]) for word, other in zip(short, full, strict=True))
    )
