"""A graph as tables of string ids, before it is indexed."""

from collections import Counter
from dataclasses import dataclass, field

import pyarrow as pa


@dataclass(frozen=True)
class GraphTables:
    """The result of every reader, with string ids. A graph needs the split "train"; an update may have none.

    In an update, fact tables keep each row's head_name and tail_name, which are otherwise merged into `entities`.
    """

    facts: dict[str, pa.Table]
    entities: pa.Table | None = None
    relations: pa.Table | None = None
    types: pa.Table | None = None  # id, type
    lists_entities: bool = True  # False if `entities` has only those that the facts, test included, use
    skipped_rows: Counter[str] = field(default_factory=Counter)  # row counts by reason
    excluded_facts: dict[int, pa.Table] = field(default_factory=dict)  # by verdict: `REJECTED` or `UNDECIDED`
    negatives: pa.Table | None = None  # `FACT_SCHEMA`: every fact that is known to be false
    held_out_negatives: dict[str, pa.Table] = field(default_factory=dict)  # the `negatives` of "valid" and "test"
    properties: pa.Table | None = None  # id, property, value: strings, one row per value
    axioms: pa.Table | None = None  # id, axiom: of relations, one row per axiom
    columns: dict[str, dict[str, str]] = field(default_factory=dict)  # file: role: column
    ignored_columns: dict[str, list[str]] = field(default_factory=dict)  # file: columns
