"""Infers a table's role, or its relation, from the name of its file, directory or sheet."""

import re
from dataclasses import dataclass
from pathlib import Path

_SPLIT_PATTERNS = {"train": "train|training", "valid": "valid|validation|val|dev", "test": "test|testing"}
_ROLE_PATTERNS = _SPLIT_PATTERNS | {
    "entities": "entities|nodes|vertices",
    "relations": "relations|relations?[-_](?:ids|map|mapping|index)|metaedges|(?:relation|relationship|edge)[-_]?types",
    "types": "types",
    "properties": "properties",
}
_SHARD_SUFFIX = re.compile(r"[-_. ]?(?:part|shard)?[-_]?\d+(?:-of-\d+)?$")
# Needs "part", "shard" or a leading zero, because P31 and P279 are two relations, not two shards of P.
_EXPLICIT_SHARD_SUFFIX = re.compile(r"(?:[-_. ]?(?:part|shard)[-_]?|[-_. ]0)\d*\d(?:-of-\d+)?$")
_GENERIC_NAMES = {"", "edges", "links", "facts", "triples", "relationships"}
# Tokens that identify neither a relation nor a data set.
_GENERIC_TOKENS = _GENERIC_NAMES | {
    *("edge", "edgelist", "triplets", "quads", "quadruples", "pairs", "samples", "examples", "data", "set", "split"),
    *("pos", "positive", "positives", "true", "numeric", "header"),
}
_NEGATIVE_TOKENS = {"neg", "negs", "negatives"}
_AMBIGUOUS_NEGATIVE_TOKENS = {"negative", "false"}  # also parts of relation names, such as negative_regulation
_POLARITY = "(?:pos|positives?|negs?|negatives)"
_POLARITY_AFFIX = re.compile(rf"^{_POLARITY}(?:$|[-_. ])|[-_. ]{_POLARITY}$", re.IGNORECASE)


@dataclass(frozen=True)
class ParsedName:
    """The tokens of a table's name or relative path, by meaning."""

    split: str | None
    is_negative: bool  # the name marks false facts
    has_negative_token: bool  # the name marks false facts, or is that of a relation such as negative_regulation
    qualifier: tuple[str, ...]  # the remaining tokens, without generic ones: ("boats",) for boats_train_edges

    @classmethod
    def from_text(cls, name: str) -> "ParsedName":
        """Parse `name`, which has no file suffix. Tokens end at punctuation and at camel-case boundaries."""
        name = re.sub(r"(?i)(?<![a-z])non[-_ ]?(?=(?:edge|link)s\b)", "neg_", name)
        tokens = re.split(r"[\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", _SHARD_SUFFIX.sub("", name)).lower())
        split_by_token = {token: split for token in tokens if (split := _match_role(token, _SPLIT_PATTERNS))}
        split = next(reversed(split_by_token.values()), None)
        negative_tokens = (_NEGATIVE_TOKENS | _AMBIGUOUS_NEGATIVE_TOKENS).intersection(tokens)
        qualifier = tuple(
            token for token in tokens if token not in _GENERIC_TOKENS | negative_tokens | split_by_token.keys()
        )
        is_negative = bool(negative_tokens & _NEGATIVE_TOKENS or (negative_tokens and (split or not qualifier)))
        return cls(split, is_negative, bool(negative_tokens), qualifier)


def _match_role(name: str, patterns: dict[str, str]) -> str | None:
    return next((role for role, pattern in patterns.items() if re.fullmatch(pattern, name)), None)


def infer_role(name: str) -> str | None:
    """Return the role that `name` implies, or None.

    The roles are the splits, "entities", "relations", "types", "properties" and "negatives".
    """
    if ParsedName.from_text(name).is_negative:
        return "negatives"
    return _match_role(_SHARD_SUFFIX.sub("", re.sub(r"^icews_[\d-]+_", "", name.lower())), _ROLE_PATTERNS)


def infer_negatives_split(name: str | Path) -> str | None:
    """Return "valid" or "test" if the table of false facts called `name` belongs to that split, and otherwise None.

    For a path whose file name has no split, the name of its directory decides if it is only a split and a polarity.
    """
    path = Path(name)
    directory = ParsedName.from_text(path.parent.name)
    split = ParsedName.from_text(path.name).split
    split = split or (directory.split if directory.is_negative or not directory.qualifier else None)
    return None if split == "train" else split


def strip_polarity(name: str) -> str:
    """Return `name` without a prefix or suffix such as `pos_` or `_negatives`."""
    return _POLARITY_AFFIX.sub("", name)


def infer_relation_name(name: str) -> str | None:
    """Return the relation of an edge table called `name`, or None if `name` is generic, such as "edges".

    `neg_supplies`, a table of false facts, gives "supplies".
    """
    if (parsed := ParsedName.from_text(name)).is_negative:
        name = strip_polarity(name) if parsed.qualifier and not parsed.split else ""
    return None if _SHARD_SUFFIX.sub("", name).lower() in _GENERIC_NAMES else _EXPLICIT_SHARD_SUFFIX.sub("", name)
