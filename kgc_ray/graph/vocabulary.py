"""The ids, names, descriptions and types of entities or of relations."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgc_ray.errors import QueryError
from kgc_ray.graph.properties import Properties
from kgc_ray.graph.ragged import Ragged

# Maximum number of entries listed in an error message.
_MAX_LISTED_ENTRIES = 8
# Maximum number of characters shown of each listed entry's description.
_MAX_DESCRIPTION_LENGTH = 70
# Maximum number of fuzzy matches.
_MAX_FUZZY_MATCHES = 5
# Maximum number of characters of a text that fuzzy matching compares.
_MAX_FUZZY_TEXT_LENGTH = 200
_PREFIXED_NAME = re.compile(r"(?:[\w.-]*:)?([^/#]+)")  # subClassOf or rdfs:subClassOf
# Full-width letters and digits, as East Asian keyboards type them, and the apostrophe that word processors substitute.
_ASCII_FORMS = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0x2019: ord("'")}
_NON_ASCII_SPACE = re.compile(r"[\xa0\u1680\u2000-\u200a\u202f\u205f\u3000]")
# Soft hyphens, zero-width spaces and direction marks. A joiner between non-ASCII characters changes their rendering.
_INVISIBLE_CHARACTER = re.compile(
    r"[\xad\u180e\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]"
    r"|(?<![^\x00-\x7f])[\u200c\u200d]|[\u200c\u200d](?![^\x00-\x7f])"
)


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """A table of entries. An entry's id is the user's string, and its index is its row."""

    kind: str  # "entity" or "relation", for messages
    # id, name and description. Optional: types and axioms, which are lists of strings, and merged_into, an id or null.
    table: pa.Table
    properties: Properties = field(default_factory=Properties)

    def __len__(self) -> int:
        return int(self.table.num_rows)

    @property
    def text_source(self) -> str:
        """The option or file in which a user lists these ids with their text, for messages."""
        return "--entities" if self.kind == "entity" else "a relations.tsv beside the facts"

    def take_first(self, count: int) -> "Vocabulary":
        """Return the vocabulary of the first `count` entries."""
        if count == len(self):
            return self
        return Vocabulary(self.kind, self.table.slice(0, count), self.properties.select_first_entities(count))

    @cached_property
    def ids(self) -> list[str]:
        return list(self.table["id"].to_pylist())

    @cached_property
    def names(self) -> list[str]:
        return list(self.table["name"].to_pylist())

    @cached_property
    def descriptions(self) -> list[str]:
        return list(self.table["description"].to_pylist())

    @cached_property
    def type_names(self) -> list[str]:
        """The distinct types, sorted."""
        return sorted(pc.unique(pc.list_flatten(self._type_lists)).to_pylist())

    @cached_property
    def types(self) -> Ragged:
        """A row for each entry, of its indices in `type_names`."""
        indices = pc.index_in(pc.list_flatten(self._type_lists), pa.array(self.type_names, pa.string()))
        return Ragged(np.asarray(indices), np.asarray(pc.list_value_length(self._type_lists).fill_null(0), np.int64))

    @property
    def has_merged_entities(self) -> bool:
        """Whether an update merged any entry into another."""
        return "merged_into" in self.table.column_names

    @cached_property
    def merge_targets(self) -> np.ndarray:
        """[entries]: the index of the entry that each was merged into, or else its own."""
        indices = np.arange(len(self))
        targets = self.find_ids(self.table["merged_into"]) if self.has_merged_entities else indices
        return np.where(targets < 0, indices, targets)

    @property
    def _type_lists(self) -> pa.ChunkedArray:
        return self.table["types"] if "types" in self.table.column_names else pa.nulls(len(self), pa.list_(pa.string()))

    @cached_property
    def _index_by_id(self) -> dict[str, int]:
        return {id_: index for index, id_ in enumerate(self.ids)}

    @cached_property
    def _index_by_normalized_id(self) -> dict[str, int]:
        """Only the ids that `normalize_id` changes."""
        return {normalized: index for index, id_ in enumerate(self.ids) if (normalized := normalize_id(id_)) != id_}

    @cached_property
    def _indices_by_local_name(self) -> dict[str, list[int]]:
        """Only the ids that are IRIs, by their text after the last `#` or `/`."""
        indices = defaultdict(list)
        for index, id_ in enumerate(self.ids):
            if "://" in id_:
                indices[id_.replace("#", "/").rpartition("/")[2]].append(index)
        return dict(indices)

    @cached_property
    def _indices_by_name(self) -> dict[str, list[int]]:
        indices = defaultdict(list)
        for index, name in enumerate(self.names):
            indices[_normalize_name(name)].append(index)
        return dict(indices)

    def find_ids(self, ids: pa.ChunkedArray) -> np.ndarray:
        """Return the index of each of `ids`, or -1."""
        return np.asarray(pc.index_in(ids, self.table["id"]).fill_null(-1))

    def find_indices(self, other: "Vocabulary") -> np.ndarray:
        """Return the index in this vocabulary of each entry of `other`, or -1."""
        return np.arange(len(self)) if other is self else self.find_ids(other.table["id"])

    def build_mask(self, members: Iterable[str] | None = None, types: Iterable[str] | None = None) -> np.ndarray:
        """Return a boolean mask of the entries that are among `members` and have one of `types`.

        `members` are ids or names. None disables that condition.
        """
        members, types = ([values] if isinstance(values, str) else values for values in (members, types))
        mask = np.full(len(self), members is None)
        mask[[self.resolve(str(member)) for member in (() if members is None else members)]] = True
        if self.has_merged_entities:
            mask &= self.merge_targets == np.arange(len(self))
        if types is None:
            return mask
        if not self.type_names:
            raise QueryError("This graph's entities have no types. Add a types.tsv to its directory, and train again.")
        names = pa.array(self.type_names)
        type_table = pa.table({"id": names, "name": names, "description": pa.repeat("", len(names))})
        type_indices = list(map(Vocabulary("type", type_table).resolve, types))
        return mask & (self.types.sum_rows(np.isin(self.types.values, type_indices)) > 0)

    def resolve(self, text: str) -> int:
        """Return the index of the entry whose id, or else name, or else IRI's local name, is `text`.

        An exact name takes precedence over a normalized one, and a merged entry gives the one that it was merged into.
        Raises `QueryError` if `text` is unknown or ambiguous.
        """
        text = text.strip()
        if text in self._index_by_id:
            return int(self.merge_targets[self._index_by_id[text]])
        normalized_id = normalize_id(text)
        for index_by_id in (self._index_by_id, self._index_by_normalized_id):
            if normalized_id in index_by_id:
                return int(self.merge_targets[index_by_id[normalized_id]])
        normalized_matches = self.find_by_name(text)
        matches = [index for index in normalized_matches if self.names[index] == text] or normalized_matches
        if not matches and (local_name := _PREFIXED_NAME.fullmatch(text)):
            matches = self._indices_by_local_name.get(local_name[1], [])
        matches = self._list_merge_targets(matches)
        if len(matches) == 1:
            return matches[0]
        if matches:
            entries = self._format_entries(matches)
            raise QueryError(f"The {self.kind} name {text!r} is ambiguous. Give one of these ids:{entries}")
        entries = self._format_entries(self.find_nearest(text))
        raise QueryError(f"No {self.kind} has the id or name {text!r}. The nearest are:{entries}")

    def find_by_name(self, text: str) -> list[int]:
        """Return the indices of the entries named `text`, ignoring case and Unicode normalization form."""
        return self._indices_by_name.get(_normalize_name(text), [])

    def find_nearest(self, text: str) -> list[int]:
        """Return the indices of the entries whose name or id is most similar to `text`, best first."""
        from rapidfuzz import fuzz, process, utils

        text = text[:_MAX_FUZZY_TEXT_LENGTH]
        matches = [
            match
            for choices in (self.names, self.ids)
            for match in process.extract(text, choices, scorer=fuzz.ratio, processor=utils.default_process)
        ]
        matches.sort(key=lambda match: -match[1])
        return self._list_merge_targets([index for _, _, index in matches])[:_MAX_FUZZY_MATCHES]

    def _list_merge_targets(self, indices: list[int]) -> list[int]:
        """Return the distinct `merge_targets` of `indices`, in order."""
        return list(dict.fromkeys(self.merge_targets[indices].tolist()))

    def _format_entries(self, indices: list[int]) -> str:
        lines = [
            f"\n  {self.ids[index]}  {self.names[index]}  {self.descriptions[index][:_MAX_DESCRIPTION_LENGTH]}".rstrip()
            for index in indices[:_MAX_LISTED_ENTRIES]
        ]
        omitted_count = len(indices) - _MAX_LISTED_ENTRIES
        return "".join(lines) + (f"\n  and {omitted_count} more" if omitted_count > 0 else "")


def normalize_id(id_: str) -> str:
    """Return `id_` in NFC, without invisible characters and with ASCII forms, for comparing ids."""
    if id_.isascii():
        return id_
    visible = _NON_ASCII_SPACE.sub(" ", _INVISIBLE_CHARACTER.sub("", id_)).translate(_ASCII_FORMS).strip()
    return unicodedata.normalize("NFC", visible or id_)


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()
