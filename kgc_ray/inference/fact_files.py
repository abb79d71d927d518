"""Reads files of facts to score and of candidate entities, and writes files of scored facts."""

from collections.abc import Sequence
from pathlib import Path

from kgc_ray.errors import InputError, QueryError
from kgc_ray.graph.facts import Facts
from kgc_ray.graph.graph import SplitGraph
from kgc_ray.graph.vocabulary import Vocabulary
from kgc_ray.inference.input_tables import resolve_fact_rows
from kgc_ray.inference.schemas import ScoredFact
from kgc_ray.inference.tables import ResultList
from kgc_ray.io import columns
from kgc_ray.io.columns import Header
from kgc_ray.io.files import DELIMITED_SUFFIXES, read_table, strip_compression_suffix
from kgc_ray.io.options import DEFAULT_READ_OPTIONS, ReadOptions
from kgc_ray.io.writers import RDF_SUFFIXES, write_rows

_COLUMNS = [
    *("head", "relation", "tail", "time", "head_name", "relation_name", "tail_name"),
    *("probability", "known", "evidence", "implied"),
]
_CANDIDATE_HEADERS = {"id", "entity", "entity_id", "name", "candidate", "candidates"}


def read_fact_file(
    graph: SplitGraph, path: Path, options: ReadOptions = DEFAULT_READ_OPTIONS, *, skip_unknown: bool = False
) -> Facts:
    """Return the facts of `path`, as `resolve_fact_rows` does."""
    return resolve_fact_rows(graph, read_table(path, options), options, skip_unknown=skip_unknown)


def read_candidates(entities: Vocabulary, path: Path, encoding: str | None = None) -> list[str]:
    """Return the ids of the entities that `path` lists, by id or name, in its id column or else its first column."""
    options = ReadOptions.parse({"encoding": encoding}) if encoding else DEFAULT_READ_OPTIONS
    header = Header.find(read_table(path, options), columns.TEXT_ALIASES)
    rows = header.rows
    if not header.indices and strip_compression_suffix(path).suffix in (*DELIMITED_SUFFIXES, ""):
        # Without a header, a comma is part of a name.
        rows = read_table(path, options.model_copy(update={"separator": "\t"}))
    cells = rows.get_column(header.indices.get("id", 0)).to_pylist()
    if cells and (header.indices or rows.is_headed or cells[0].lower() in _CANDIDATE_HEADERS):
        try:
            entities.resolve(cells[0])
        except QueryError:  # the first row names no entity, so it is the header
            rows, cells = rows[1:], cells[1:]
    if not cells:
        raise InputError(f"{path} lists no entities. Give an id or a name on each line.")
    return [entities.ids[index] for index in rows.resolve_values(entities.resolve, cells)]


def write_scored_facts(path: Path, facts: Sequence[ScoredFact], *, has_times: bool) -> None:
    """Write `facts` to `path` in the format of its suffix. RDF output has no probabilities or evidence."""
    column_names = [name for name in _COLUMNS if has_times or name != "time"]
    if path.suffix.lower() == ".jsonl":
        lines = (fact.model_dump_json(include=set(column_names)) + "\n" for fact in facts)
        path.write_text("".join(lines), encoding="utf-8")
        return
    table = ResultList(ScoredFact, facts).to_arrow().select(column_names)
    if path.suffix.lower() in RDF_SUFFIXES:
        from kgc_ray.io.rdf.syntax import write_triples

        write_triples(path, table)
    else:
        write_rows(path, table)
