"""Detects header rows and maps columns to roles by name, including the names of Neo4j, Neptune and Gephi exports."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgc_ray.errors import InputError
from kgc_ray.io.options import DEFAULT_READ_OPTIONS, ReadOptions
from kgc_ray.io.rows import Rows

ColumnAliases = dict[str, list[str]]  # role: normalized column names, in order of priority

ID_SPACE_SEPARATOR = "\0"  # between a Neo4j id space and an id; text files cannot contain it
ID_SPACE_PATTERN = r"^[^\x00]*\x00"
_MAX_HEADER_ROWS = 10  # leading rows that are searched for a header
_NEO4J_KEYWORD = re.compile(r".*:(ID|START_ID|END_ID|TYPE|LABEL)(?:\((.+?)\))?(?:\{.*\})?")
_DATA_TYPE_SUFFIX = re.compile(
    r"(?i):(?:string|char|int|long|short|byte|float|double|bool|boolean|point|duration|token|(?:local)?(?:date|time|datetime))"
    r"(?:\(\w+\))?(?:\[\])?(?:\{.*\})?$"
)
# The JSON object around a record's attributes in APOC, graphology and Cytoscape.js. Only the last has its id in it.
_CONTAINER_PREFIX = re.compile(r"^(?:(?:properties|attributes)\.(?!id$)|data\.)")
_RESERVED_NAMES = {"~id", "~label", "~from", "~to", "_labels", "_start", "_end", "_type", "_from", "_to"}
_APOC_JSON_NAMES = {"id", "labels", "label", "start.id", "end.id"}


def _parse_aliases(**names: str) -> ColumnAliases:
    return {role: text.split() for role, text in names.items()}


def _add_node_suffixes(*words: str) -> str:
    return " ".join(word + suffix for word in words for suffix in ("id", "", "node", "nodeid", "entity"))


# The names of a relation column that are unlikely to be a relation or to name another column.
UNAMBIGUOUS_RELATION_ALIASES = [
    *("relation", "relationid", "predicate", "predicateid", "relationship", "relationshipid", "relationtype"),
    *("relationshiptype", "reltype", "rel", "edgetype", "edgelabel", "metaedge"),
]
FACT_ALIASES = _parse_aliases(
    head=f"head {_add_node_suffixes('head', 'subject', 'start', 'source', 'from', 'src')} "
    "subj sub node1 node1id entity1 entity1id xindex xid e1 h s",
    relation=f"{' '.join(UNAMBIGUOUS_RELATION_ALIASES)} "
    "property pred interaction type typeid labels label kind edge link edgekey r p",
    tail=f"tail {_add_node_suffixes('tail', 'object', 'end', 'target', 'to', 'dst')} "
    "obj destination destinationid node2 node2id entity2 entity2id yindex yid e2 t o",
    time="time date timestamp datetime day year",
)
TEXT_ALIASES = _parse_aliases(
    id="id entityid nodeindex nodeid relationid identifier iri uri entity node relation key",
    name="name label title displayname preflabel lbl",
    description="description text definition comment summary abstract desc",
    types="labels types type nodetype entitytype kind class category",
)
PROPERTY_ALIASES = _parse_aliases(
    id="id entityid nodeid entity node subject head",
    property="property attribute key predicate relation name",
    value="value literal object tail",
)
TYPE_ALIASES = _parse_aliases(id="id entityid entity", type="type typeid class category", name="name typename label")


def normalize_column_name(cell: str) -> str:
    """Return the header cell `cell` case-folded, without punctuation, type suffixes or a `properties.` prefix."""
    if keyword := _NEO4J_KEYWORD.fullmatch(cell):
        cell = keyword[1]
        return "labels" if cell == "LABEL" else cell.replace("_", "").lower()
    cell = "labels" if cell == "~label" else _DATA_TYPE_SUFFIX.sub("", cell)
    return "".join(filter(str.isalnum, _CONTAINER_PREFIX.sub("", cell).casefold()))


def get_property_name(cell: str) -> str:
    """Return the header cell `cell` without a type suffix or a `properties.` prefix: "lat" for `lat:double`."""
    return _CONTAINER_PREFIX.sub("", _DATA_TYPE_SUFFIX.sub("", cell)).removeprefix("properties.")


def find_reserved_columns(names: list[str]) -> set[int]:
    """Return the indices of the header cells `names` that a graph database's export format reserves."""
    has_properties = "labels" in names and any(name.startswith("properties.") for name in names)
    reserved = _RESERVED_NAMES | ({"_id"} if "_labels" in names else set())
    if "type" in names and (has_properties or "start.id" in names):
        reserved |= _APOC_JSON_NAMES
    return {index for index, name in enumerate(names) if name in reserved or _NEO4J_KEYWORD.fullmatch(name)}


def find_named_column(names: list[str], name: str) -> int | None:
    """Return the index of `name` among the header cells `names`: an exact match, else a normalized one, else None."""
    for convert in (str, str.casefold, normalize_column_name):
        if convert(name) and convert(name) in (converted := list(map(convert, names))):
            return converted.index(convert(name))
    return None


def collect_header_names(rows: Rows) -> set[str]:
    """Return the normalized cells of every leading row of `rows` that could be its header."""
    return {normalize_column_name(cell) for row in rows.cells[:_MAX_HEADER_ROWS].to_pylist() for cell in row}


def check_named_columns(options: ReadOptions, names: set[str]) -> None:
    """Raise `InputError` if `options.columns` has a column name that is not among the normalized `names`.

    Without this check, a misspelled name would silently fall back to a default alias.
    """
    for name in (part for column in options.columns.values() for part in str(column).split("+")):
        if name != "none" and not name.isdigit() and normalize_column_name(name) not in names:
            raise InputError(f"No table has the column {name}. Give a name from its header, or its number from 1.")


def get_numbered_columns(options: ReadOptions, aliases: ColumnAliases) -> dict[str, int]:
    """Return the zero-based index of each role in `aliases` that `options.columns` selects by column number."""
    return {
        role: int(name) - 1
        for role, name in options.columns.items()
        if role in aliases and re.fullmatch(r"[1-9]\d*", str(name))
    }


def override_indices(indices: dict[str, int], numbered: dict[str, int]) -> dict[str, int]:
    """Return the column `indices` by role, updated by `numbered`. A column in `numbered` loses any other role."""
    return {role: index for role, index in indices.items() if index not in numbered.values()} | numbered


@dataclass(frozen=True)
class Header:
    """A table's presumed header row, and the columns that match each role. It may match no role."""

    rows: Rows  # the header row and all rows below it
    candidates: dict[str, list[int]]  # role: indices of the matching columns, in order of priority
    explicit_roles: frozenset[str] = frozenset()  # roles whose column `ReadOptions.columns` selects

    @classmethod
    def find(cls, rows: Rows, aliases: ColumnAliases, options: ReadOptions = DEFAULT_READ_OPTIONS) -> "Header":
        """Return the header of `rows`, matching the names in `options.columns`, then reserved names, then `aliases`.

        The header is the first row, unless a later row matches two roles and has only titles or column groups above it.
        """
        selected = {str(role): str(name).split("+")[0] for role, name in options.columns.items() if role in aliases}
        first_header = cls._from_first_row(rows, aliases, selected)
        if rows.is_headed or len(first_header.candidates) > 1:
            return first_header
        leading_rows = rows.cells[:_MAX_HEADER_ROWS].to_pylist()
        for row_index, row in enumerate(leading_rows[1:], 1):
            # A title is shorter than a fact. The name of a group of columns is followed by empty cells.
            if all(len(above) < min(len(row), 3) or ("" in above and all(row)) for above in leading_rows[:row_index]):
                header = cls._from_first_row(rows[row_index:], aliases, selected)
                if len(header.candidates) > 1:
                    return header
        return first_header

    @classmethod
    def _from_first_row(cls, rows: Rows, aliases: ColumnAliases, selected: dict[str, str]) -> "Header":
        names = rows.first_row
        cells, reserved = list(map(normalize_column_name, names)), find_reserved_columns(names)
        explicit = {
            role: index
            for role, name in selected.items()
            if name != "none" and not name.isdigit() and (index := find_named_column(names, name)) is not None
        }
        matches = {}
        for role, role_aliases in aliases.items():
            unavailable = {*explicit.values(), *(reserved if role == "name" else ())}  # APOC's `label` is no name
            priorities = sorted(
                (index not in reserved, role_aliases.index(cell), index)
                for index, cell in enumerate(cells)
                if cell in role_aliases and index not in unavailable and selected.get(role) != "none"
            )
            matches[role] = [explicit[role]] if role in explicit else [index for *_, index in priorities]
        return cls(rows, {role: indices for role, indices in matches.items() if indices}, frozenset(explicit))

    @property
    def indices(self) -> dict[str, int]:
        """The column index of each role: its first candidate that no earlier role has taken."""
        indices: dict[str, int] = {}
        for role, candidates in self.candidates.items():
            if unassigned := [index for index in candidates if index not in indices.values()]:
                indices[role] = unassigned[0]
        return indices

    @property
    def body(self) -> Rows:
        """The rows below the header, without the copies of it that concatenated files contain.

        Raises `InputError` if a matched column name occurs twice, or if a row has more cells than the header.
        """
        names = self.rows.first_row
        body = self.rows[1:]
        if duplicates := [names[index] for index in self.indices.values() if names.count(names[index]) > 1]:
            self.raise_error(f"two columns are named {duplicates[0]}. Rename the one to ignore.")
        is_header = np.array(pc.equal(body.get_column(0), names[0])) & (len(names) > 1)
        if is_header.any():
            is_header[is_header] = [row == names for row in body.cells.filter(is_header).to_pylist()]
            body.skipped_rows["repeated headers"] += int(is_header.sum())
            body = body[~is_header]
        has_row_names = bool((body.cell_counts == len(names) + 1).all())
        body.reject_rows(
            body.cell_counts > len(names),
            "this row has more cells than the header. Quote any cell that holds a separator."
            + " If each row starts with a row name, as in R, start the header with a separator." * has_row_names,
        )
        return body

    def read_ids(self, body: Rows, role: str) -> pa.ChunkedArray:
        """Return the column of `body` for `role`, with each id prefixed by the header's Neo4j id space, if any."""
        index = self.indices[role]
        ids = body.get_column(index)
        keyword = _NEO4J_KEYWORD.fullmatch(self.rows.first_row[index])
        return pc.binary_join_element_wise(keyword[2], ids, ID_SPACE_SEPARATOR) if keyword and keyword[2] else ids

    def raise_error(self, problem: str) -> None:
        """Raise an `InputError` that quotes the header row and states `problem`."""
        self.rows[:1].reject_rows(np.ones(1), problem)
