"""The axioms that a schema declares for relations, such as `symmetric` or `domain City`."""

import pyarrow as pa
import pyarrow.compute as pc

from kgc_ray.graph.vocabulary import Vocabulary

AXIOM_COLUMN = "axioms"  # of a relations table, and of the relation vocabulary
AXIOM_SEPARATOR = "|"  # between the axioms in one cell; an IRI cannot contain it
_AXIOM_SCHEMA = pa.schema({"id": pa.string(), "axiom": pa.string()})


def split_axioms(ids: pa.ChunkedArray, cells: pa.ChunkedArray) -> pa.Table:
    """Return a row (id, axiom) for each axiom in `cells`, which has one cell for each of the relation `ids`."""
    lists = pc.split_pattern(cells.combine_chunks(), AXIOM_SEPARATOR)
    axioms = pc.utf8_trim_whitespace(lists.flatten())
    table = pa.table([ids.take(lists.value_parent_indices()), axioms], schema=_AXIOM_SCHEMA)
    return table.filter(pc.not_equal(axioms, ""))


def make_axiom_table(relations: Vocabulary) -> pa.Table:
    """Return the axioms of `relations` as rows (id, axiom): the inverse of `attach_axioms`."""
    if AXIOM_COLUMN not in relations.table.column_names:
        return _AXIOM_SCHEMA.empty_table()
    lists = relations.table[AXIOM_COLUMN].combine_chunks()
    return pa.table([relations.table["id"].take(lists.value_parent_indices()), lists.flatten()], schema=_AXIOM_SCHEMA)


def attach_axioms(relations: Vocabulary, *tables: pa.Table | None) -> Vocabulary:
    """Return `relations` with a column that lists each one's axioms in `tables` (id, axiom), if there are any."""
    axioms = pa.concat_tables([_AXIOM_SCHEMA.empty_table(), *filter(None, tables)])
    if not axioms:
        return relations
    distinct = axioms.group_by(axioms.column_names).aggregate([]).sort_by("axiom")
    lists = distinct.group_by("id", use_threads=False).aggregate([("axiom", "list")])
    column = lists["axiom_list"].take(pc.index_in(relations.table["id"], lists["id"]))
    column = column.fill_null(pa.scalar([], column.type))
    return Vocabulary(relations.kind, relations.table.append_column(AXIOM_COLUMN, column))
