"""Merges tables of names and descriptions."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgc_ray.io.merge_tables.nodes import NodeTable
from kgc_ray.io.tables import (
    is_empty,
    make_text_table,
)


def merge_end_names(text: pa.Table | None, names: pa.Table) -> pa.Table | None:
    """Return `text` extended by the ids that only `names` (id, name, from a fact table's name columns) has."""
    names = names.filter(pc.not_equal(names["name"], "")).group_by("id").aggregate([("name", "min")])
    return merge_text(text, make_text_table(names["id"], names["name_min"]))


def merge_text(preferred: pa.Table | None, others: pa.Table | None) -> pa.Table | None:
    """Return the text table `preferred`, extended by the rows of `others` whose ids it lacks."""
    if preferred is None or others is None:
        return others if preferred is None else preferred
    return pa.concat_tables(
        [preferred, others.filter(pc.invert(pc.is_in(others["id"], preferred["id"].combine_chunks())))]
    )


def merge_rows_by_id(parts: list[NodeTable]) -> pa.Table | None:
    """Return one row for each id. Its rows may repeat or complement each other, but a conflict is an `InputError`."""
    if not parts:
        return None
    text = pa.concat_tables(nodes.text.drop_columns("types") for nodes in parts)
    if pc.count_distinct(text["id"]).as_py() == len(text):
        return text
    nullable_text = pa.table(
        {name: pc.if_else(pc.equal(text[name], ""), None, text[name]) for name in text.column_names}
    )
    merged = nullable_text.group_by("id", use_threads=False).aggregate([("name", "first"), ("description", "first")])
    merged = make_text_table(
        merged["id"], merged["name_first"].fill_null(""), merged["description_first"].fill_null("")
    )
    for table, rows in ((nodes.text, nodes.body) for nodes in parts):
        merged_text = merged.take(pc.index_in(table["id"], merged["id"]))
        for name in ("name", "description"):
            differs = np.asarray(pc.not_equal(table[name], merged_text[name])) & ~is_empty(table[name])
            rows.reject_rows(
                differs,
                f"an earlier row gives this id another {name}. If they are two entities, give them distinct ids, in "
                "the facts too. If they are one, keep one of the rows.",
            )
    return merged
