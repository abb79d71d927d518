"""Reads ontologies in the OBO format through obonet. Imports are not followed."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from obonet.read import get_sections

from kgc_ray.errors import InputError
from kgc_ray.io.axioms import AXIOM_COLUMN, AXIOM_SEPARATOR
from kgc_ray.io.delimited import read_lines
from kgc_ray.io.options import ReadOptions
from kgc_ray.io.rows import Rows

_TEXT_HEADER = ("id", "name", "description")
_QUOTED_TEXT = re.compile(r'"((?:[^"\\]|\\.)*)')
_LITERAL_PROPERTY = re.compile(r'(\S+)\s+(".*)')
_ESCAPES = {"n": "\n", "t": "\t", "W": " "}
_CLASS_AXIOM_TAGS = ("intersection_of", "union_of", "disjoint_from", "equivalent_to")
# The axiom keyword of each tag of a [Typedef] whose value is `true`, and of each whose value is an id.
_AXIOM_BY_FLAG = {f"is_{name}": name for name in ("symmetric", "asymmetric", "transitive", "functional")}
_AXIOM_BY_FLAG["is_anti_symmetric"] = "asymmetric"
_AXIOM_BY_TAG = {"inverse_of": "inverse", "domain": "domain", "range": "range"}


def read_obo(path: Path, options: ReadOptions) -> list[Rows]:
    """Return the fact table of the OBO file `path`, then its other nonempty tables, each with its role as its part.

    `is_a` and `relationship` are facts, `name` and `def` are text, `namespace` and `instance_of` are types, and a
    literal `property_value` is a property.
    """
    try:
        typedefs, terms, instances, _ = get_sections(_iterate_lines(path, options.encoding))
    except InputError:
        raise
    except ValueError as error:
        reason = " ".join(str(error).split())
        raise InputError(f"{path} is not valid OBO ({reason}). Write that line as `tag: value`.") from None
    stanzas = [*terms, *instances]
    if not all(stanza.get("id") for stanza in (*typedefs, *stanzas)):
        raise InputError(f"{path} has a stanza without an id. Add an `id:` line to it.")
    names = {stanza["id"]: _unescape_text(stanza.get("name", "")) for stanza in (*typedefs, *stanzas)}
    obsolete_ids = {stanza["id"] for stanza in stanzas if stanza.get("is_obsolete") == "true"}
    annotation_ids = {typedef["id"] for typedef in typedefs if typedef.get("is_metadata_tag") == "true"}
    skipped_rows = Counter({"about a deprecated term": len(obsolete_ids)})
    facts, entities, types, properties = [], [], [], []
    for stanza in (stanza for stanza in stanzas if stanza["id"] not in obsolete_ids):
        id_ = stanza["id"]
        entities.append((id_, names[id_], _unquote_text(stanza.get("def", ""))))
        for clause in [f"is_a {parent}" for parent in stanza.get("is_a", [])] + stanza.get("relationship", []):
            if len(words := clause.split()) != 2:
                raise InputError(f"{path}, {id_}: `{clause}` must be one relation and one id. Fix that line.")
            if words[0] in annotation_ids or words[1] in obsolete_ids:
                skipped_rows[
                    "annotations and metadata" if words[0] in annotation_ids else "about a deprecated term"
                ] += 1
            else:
                facts.append((id_, *words))
        types += [
            (id_, names.get(stanza[tag]) or stanza[tag]) for tag in ("namespace", "instance_of") if stanza.get(tag)
        ]
        for literal in filter(None, map(_LITERAL_PROPERTY.match, stanza.get("property_value", []))):
            if value := _unquote_text(literal[2]).strip():
                properties.append((id_, names.get(literal[1]) or literal[1], value))
        skipped_rows["about the schema"] += sum(len(stanza.get(tag, [])) for tag in _CLASS_AXIOM_TAGS)
    relation_ids = {relation for _, relation, _ in facts}
    relations = [
        (typedef["id"], names[typedef["id"]], _unquote_text(typedef.get("def", "")), _format_axioms(typedef, names))
        for typedef in typedefs
        if typedef["id"] in relation_ids
    ]
    tables = {
        "facts": [("head", "relation", "tail"), *facts],
        "entities": [_TEXT_HEADER, *entities],
        "relations": [(*_TEXT_HEADER, AXIOM_COLUMN), *relations],
        "types": [("id", "type"), *types],
        "properties": [("id", "property", "value"), *properties],
    }
    parts = [
        Rows.from_lists(path, rows, range(len(rows)), part=role, unit="item", is_headed=True)
        for role, rows in tables.items()
        if role == "facts" or len(rows) > 1
    ]
    parts[0].skipped_rows.update(+skipped_rows)
    return parts


def _format_axioms(typedef: dict[str, Any], names: dict[str, str]) -> str:
    """Return the axioms of the stanza `typedef` as one cell. `names` has the name of each class by id."""

    def list_values(tag: str) -> list[str]:
        values = typedef.get(tag, [])
        return [values] if isinstance(values, str) else list(values)

    axioms = [keyword for tag, keyword in _AXIOM_BY_FLAG.items() if "true" in list_values(tag)]
    axioms += [
        f"{keyword} {id_ if keyword == 'inverse' else names.get(id_) or id_}"
        for tag, keyword in _AXIOM_BY_TAG.items()
        for id_ in list_values(tag)
    ]
    return AXIOM_SEPARATOR.join(axioms)


def _iterate_lines(path: Path, encoding: str) -> Iterator[str]:
    """Yield the lines of `path` with a blank line before each stanza and nowhere else, as obonet requires."""
    for _, text in read_lines(path, encoding):
        for line in filter(None, map(str.strip, text.split("\n"))):
            yield from ("", line) if line.startswith("[") else (line,)


def _unescape_text(text: str) -> str:
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), text)


def _unquote_text(value: str) -> str:
    """Return the quoted text that `value` starts with, without the references or the data type after it."""
    return _unescape_text(quoted[1]) if (quoted := _QUOTED_TEXT.match(value)) else value
