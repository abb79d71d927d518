"""Reads RDF as tables. Labels and comments become text, classes become types, and other literals become properties."""

from collections import Counter, defaultdict
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgc_ray.io.axioms import AXIOM_COLUMN, AXIOM_SEPARATOR
from kgc_ray.io.names import derive_name
from kgc_ray.io.options import ReadOptions
from kgc_ray.io.rdf import terms
from kgc_ray.io.rdf.statements import SCHEMA_ROWS, Statements
from kgc_ray.io.rows import Rows


def read_rdf(path: Path, options: ReadOptions) -> list[Rows]:
    """Return the fact table of the RDF file `path`, then its other nonempty tables, each with its role as its part."""
    statements = Statements(path)
    ids, skipped_rows = statements.ids, statements.skipped_rows
    is_type = statements.select_predicates([terms.TYPE])
    facts, types = statements.links.filter(~is_type), statements.links.filter(is_type)
    is_text = statements.select_predicates(terms.NAME_PREDICATES + terms.DESCRIPTION_PREDICATES, statements.literals)
    texts, values = _rank_languages(statements.literals.filter(is_text)), statements.literals.filter(~is_text)
    names = _select_text(ids, texts, terms.NAME_PREDICATES)
    # Wikibase labels the property entity, not its direct predicate.
    label_ids = pc.replace_substring_regex(ids, terms.WIKIBASE_DIRECT_PATTERN, r"/entity/\1")
    label_indices = pc.index_in(label_ids, ids)
    names, descriptions = (
        pc.coalesce(text, text.take(label_indices))
        for text in (names, _select_text(ids, texts, terms.DESCRIPTION_PREDICATES))
    )
    text = pa.table({"id": ids, "name": names, "description": descriptions})
    has_text = np.asarray(pc.or_(names.is_valid(), descriptions.is_valid()))
    is_linked, is_relation = statements.make_mask(facts["head"], facts["tail"]), statements.make_mask(facts["relation"])
    is_schema = statements.is_property | statements.make_mask(facts["relation"], types["tail"], values["relation"])
    is_schema |= statements.match_ids(terms.WIKIBASE_DIRECT_PATTERN) | statements.is_excluded
    is_entity = is_linked | (has_text & ~is_schema)

    def select_entity_rows(table: pa.Table) -> pa.Table:
        """Return the rows of `table` that may describe an entity of this file or of another one."""
        is_about_schema = statements.select(
            "head", (statements.is_property | statements.is_excluded) & ~is_linked, table
        )
        skipped_rows[SCHEMA_ROWS] += int(is_about_schema.sum())
        table = table.filter(~is_about_schema)
        if len(facts) and not statements.select("head", is_entity, table).any():
            skipped_rows["about a resource in no fact"] += len(table)
            return table.slice(0, 0)
        return table

    types, values = select_entity_rows(types), select_entity_rows(_select_best_language(values))
    type_table = pa.table({"id": ids.take(types["head"]), "type": _get_names(text, types["tail"])})
    tables = {
        "entities": text.filter(has_text & is_entity),
        "relations": _build_relation_table(
            text, has_text & is_relation, _list_axioms(statements, text, is_relation, types)
        ),
        "types": pa.concat_tables([type_table, *_build_term_types(statements, is_linked)]),
        "properties": pa.table(
            {
                "id": ids.take(values["head"]),
                "property": _get_names(text, values["relation"], is_unique=True),
                "value": values["value"],
            }
        ),
        "negatives": _look_up_ids(ids, statements.negatives),
    }
    return [
        Rows.from_table(path, _look_up_ids(ids, facts), part="facts", skipped_rows=+skipped_rows),
        *(Rows.from_table(path, table, part=role) for role, table in tables.items() if len(table)),
    ]


def _build_relation_table(text: pa.Table, is_listed: np.ndarray, axioms: dict[int, list[str]]) -> pa.Table:
    """Return the rows of `text` that `is_listed` selects or that have `axioms`, which are by resource index."""
    indices = sorted({*np.flatnonzero(is_listed).tolist(), *axioms})
    table = text.take(pa.array(indices, pa.int32()))
    cells = [AXIOM_SEPARATOR.join(axioms.get(index, ())) for index in indices]
    return table.append_column(AXIOM_COLUMN, [cells]) if axioms else table


def _list_axioms(
    statements: Statements, text: pa.Table, is_relation: np.ndarray, types: pa.Table
) -> dict[int, list[str]]:
    """Return the axioms of each relation, by resource index. `types` has the `rdf:type` links.

    A domain or range is repeated for each of its subclasses that has an instance.
    """
    subclass_links = statements.links.filter(statements.select_predicates([terms.SUBCLASS]))
    subclasses, superclasses = subclass_links["head"].to_numpy(), subclass_links["tail"].to_numpy()
    has_instance = statements.make_mask(types["tail"])

    @cache
    def list_type_names(class_index: int) -> list[str]:
        is_included = np.arange(len(text)) == class_index
        while (is_added := is_included[superclasses] & ~is_included[subclasses]).any():
            is_included[subclasses[is_added]] = True
        return list(_get_names(text, pa.array(np.flatnonzero(is_included & has_instance))).to_pylist())

    axioms = defaultdict(list)
    for row in statements.axioms.filter(statements.select("head", is_relation, statements.axioms)).to_pylist():
        predicate, value = (statements.ids[row[column]].as_py() for column in ("relation", "tail"))
        if predicate == terms.TYPE:
            axioms[row["head"]].append(terms.AXIOM_BY_TYPE[value])
        else:
            keyword = terms.AXIOM_BY_PREDICATE[predicate]
            for argument in [value] if keyword == "inverse" else list_type_names(row["tail"]):
                axioms[row["head"]].append(f"{keyword} {argument}")
    return axioms


def _look_up_ids(ids: pa.Array, links: pa.Table) -> pa.Table:
    columns = [pa.chunked_array(map(ids.take, column.chunks), pa.string()) for column in links.columns]
    return pa.table(columns, links.column_names)


def _rank_languages(literals: pa.Table) -> pa.Table:
    """Return `literals` with a `language_rank`: English first, then untagged, then by language frequency."""
    counts = literals.group_by("language").aggregate([([], "count_all")])
    by_frequency = counts.sort_by([("count_all", "descending"), ("language", "ascending")])["language"].to_pylist()
    return literals.append_column(
        "language_rank", pc.index_in(literals["language"], pa.array(["en", "", *by_frequency]))
    )


def _select_text(ids: pa.Array, texts: pa.Table, predicates: list[str]) -> pa.ChunkedArray:
    """Return each id's value in `texts`, or null: by language rank, then by the order of `predicates`, then sorted."""
    priorities = pc.index_in(ids, pa.array(predicates)).take(texts["relation"])
    texts = texts.append_column("priority", priorities).filter(priorities.is_valid())
    texts = texts.sort_by([(name, "ascending") for name in ("language_rank", "priority", "value")])
    return texts["value"].take(pc.index_in(pa.array(np.arange(len(ids), dtype=np.int32)), texts["head"]))


def _select_best_language(literals: pa.Table) -> pa.Table:
    """Return the nonblank `literals`, keeping each resource's values of a property in one language."""
    literals = _rank_languages(literals.filter(pc.not_equal(pc.utf8_trim_whitespace(literals["value"]), "")))
    keys = (literals["head"].to_numpy().astype(np.int64) << 32) + literals["relation"].to_numpy()
    groups, ranks = np.unique(keys, return_inverse=True)[1], literals["language_rank"].to_numpy()
    best_ranks = np.full(len(ranks), ranks.max(initial=0))
    np.minimum.at(best_ranks, groups, ranks)
    return literals.filter(ranks == best_ranks[groups])


def _get_names(text: pa.Table, indices: pa.ChunkedArray, *, is_unique: bool = False) -> pa.ChunkedArray:
    """Return the label or derived name of each of `indices`. With `is_unique`, ids replace shared names."""
    distinct = pc.unique(indices)
    rows = text.take(distinct).to_pylist()
    names = [row["name"] or derive_name(row["id"]) for row in rows]
    if is_unique:
        counts = Counter(names)
        names = [name if counts[name] == 1 else row["id"] for name, row in zip(names, rows, strict=True)]
    return pa.array(names, pa.string()).take(pc.index_in(indices, distinct))


def _build_term_types(statements: Statements, is_linked: np.ndarray) -> list[pa.Table]:
    """Return (id, type) tables that distinguish classes from properties, if the facts link both, as in a vocabulary."""
    masks = {"Class": statements.is_class & is_linked, "Property": statements.is_property & is_linked}
    if not all(mask.any() for mask in masks.values()):
        return []
    return [
        pa.table({"id": statements.ids.filter(mask), "type": pa.repeat(name, int(mask.sum()))})
        for name, mask in masks.items()
    ]
