"""What a schema declares about each relation, and what a standard relation name implies."""

import re
from dataclasses import dataclass

from kgc_ray.graph.vocabulary import Vocabulary

# Names of transitive hierarchies, after `_normalize_name`. The facts of a tree cannot show whether it is transitive.
_HIERARCHY_NAME = re.compile(
    r"isa|(is)?a?(kind|part|subset|subtype|subclass|subproperty|subcategory|subregion|ancestor|descendant)of"
    r"|(has)?(subclass|superclass|hypernym|hyponym)(of)?|(has)?(broader|narrower)(transitive)?"
    r"|haspart(s|\(s\))?|contains|(is)?(located|contained)(in|within)(place)?"
)
_SYMMETRIC_IDS = (
    "http://www.w3.org/2002/07/owl#sameAs",
    "http://www.w3.org/2002/07/owl#disjointWith",
    "http://www.w3.org/2004/02/skos/core#related",
)


@dataclass(frozen=True)
class Axioms:
    """The declarations about one relation."""

    is_symmetric: bool
    is_asymmetric: bool
    is_transitive: bool
    has_hierarchy_name: bool
    inverse_ids: list[str]
    head_types: list[str]
    tail_types: list[str]


def read_axioms(relations: Vocabulary) -> list[Axioms]:
    """Return the axioms of each relation, from its id, its name and the optional `axioms` column of `relations`."""
    has_column = "axioms" in relations.table.column_names
    rows = relations.table["axioms"].to_pylist() if has_column else [None] * len(relations)
    return [
        _parse_axioms(id_, name, row or []) for id_, name, row in zip(relations.ids, relations.names, rows, strict=True)
    ]


def _parse_axioms(relation_id: str, name: str, entries: list[str]) -> Axioms:
    def list_arguments(keyword: str) -> list[str]:
        return [entry.removeprefix(f"{keyword} ") for entry in entries if entry.startswith(f"{keyword} ")]

    return Axioms(
        is_symmetric="symmetric" in entries or relation_id in _SYMMETRIC_IDS,
        is_asymmetric="asymmetric" in entries,
        is_transitive="transitive" in entries,
        has_hierarchy_name=any(_HIERARCHY_NAME.fullmatch(_normalize_name(text)) for text in (relation_id, name)),
        inverse_ids=list_arguments("inverse"),
        head_types=list_arguments("domain"),
        tail_types=list_arguments("range"),
    )


def _normalize_name(text: str) -> str:
    """Return the local name of `text` in lower case, without word separators."""
    return re.sub(r"[\s_-]", "", re.split(r"[#/:]", text)[-1]).lower()
