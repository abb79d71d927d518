"""Readers for the directory layouts of published benchmarks: OpenKE, KG-S2S, KG-BERT, SimKGC, NELL-One and CoDEx."""

import re
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgc_ray.errors import InputError
from kgc_ray.graph.facts import NO_TIME
from kgc_ray.graph.graph import SPLITS
from kgc_ray.io.delimited import read_prefix, read_rows
from kgc_ray.io.directories.selection import find_graph_files
from kgc_ray.io.merge_tables import GraphTables, merge_text
from kgc_ray.io.options import ReadOptions
from kgc_ray.io.records import parse_json
from kgc_ray.io.rows import Rows
from kgc_ray.io.tables import TRIPLE_COLUMNS, make_text_table, parse_facts

_ICEWS14_YEAR = 2014  # KG-S2S writes this graph's dates without their year

TextById = dict[str, str]


def read_benchmark_facts(directory: Path) -> dict[str, pa.Table] | None:
    """Return the fact tables of `directory` by split, or None if it has no benchmark layout."""
    if (directory / "train2id.txt").exists():
        return _read_numbered_facts(directory)
    if (directory / "path_graph").exists():
        return _read_nell_facts(directory)
    if len(train_paths := list(directory.glob("triples/*/train.txt"))) == 1:  # CoDEx
        roles = find_graph_files(train_paths[0].parent)
        return {str(role): _read_facts(path) for path, role in roles.items() if role in SPLITS}
    return None


def add_benchmark_text(tables: GraphTables, directory: Path) -> GraphTables:
    """Return `tables` with the text of any benchmark text files in `directory`, for the ids that have none."""
    entities, relations = (
        _read_text_table(directory, category, tables.facts) for category in ("entities", "relations")
    )
    return replace(
        tables, entities=merge_text(tables.entities, entities), relations=merge_text(tables.relations, relations)
    )


def _read_facts(path: Path) -> pa.Table:
    return parse_facts(read_rows(path))[0]


def _read_nell_facts(directory: Path) -> dict[str, pa.Table]:
    def read_tasks(name: str) -> pa.Table:
        triples = _read_task_triples(directory / f"{name}_tasks.json")
        columns = {
            column: pa.array([triple[i] for triple in triples], pa.string()) for i, column in enumerate(TRIPLE_COLUMNS)
        }
        return pa.table(columns | {"time": np.full(len(triples), NO_TIME, np.int32)})

    train = pa.concat_tables([_read_facts(directory / "path_graph"), read_tasks("train")])
    return {"train": train, "valid": read_tasks("dev"), "test": read_tasks("test")}


def _read_task_triples(path: Path) -> list[list[str]]:
    def is_triple(value: Any) -> bool:
        return isinstance(value, list) and len(value) >= 3 and all(isinstance(id_, str) for id_ in value[:3])

    tasks = _read_json_object(path)
    for name, task in tasks.items():
        if not (isinstance(task, list) and all(map(is_triple, task))):
            raise InputError(f"{path}: task {name!r} must be a list of [head, relation, tail] lists of strings.")
    return [triple for task in tasks.values() for triple in task]


def _read_numbered_facts(directory: Path) -> dict[str, pa.Table]:
    """Read the OpenKE and KG-S2S layout: rows of `head tail relation` numbers, which `*2id.txt` files map to ids."""
    entities = _read_counted_rows(directory / "entity2id.txt")
    relations = _read_counted_rows(directory / "relation2id.txt")
    train_rows = _read_counted_rows(directory / "train2id.txt")
    is_relation = [pc.all(pc.is_in(train_rows.get_column(i), relations.get_column(1))).as_py() for i in (1, 2)]
    column_indices = (0, 1, 2) if is_relation == [True, False] else (0, 2, 1)  # forks put the relation in the middle

    def read_split(path: Path) -> pa.Table:
        rows, columns = train_rows if path == train_rows.path else _read_counted_rows(path), {}
        for column, column_index in zip(TRIPLE_COLUMNS, column_indices, strict=True):
            id_table = relations if column == "relation" else entities
            columns[column] = id_table.get_column(0).take(
                pc.index_in(rows.get_column(column_index), id_table.get_column(1))
            )
            rows.reject_rows(
                columns[column].is_null(), f"the {column}'s number is not in {id_table.path.name}. Add it there."
            )
        times = pa.array(map(_parse_month_and_day, rows.get_column(3).to_pylist()), pa.int32())
        rows.reject_rows(times.is_null(), "the fourth cell must be a day, like May-13.")
        return pa.table(columns | {"time": times})

    return {split: read_split(path) for split in SPLITS if (path := directory / f"{split}2id.txt").exists()}


def _parse_month_and_day(text: str) -> int | None:
    try:
        return datetime.strptime(f"{_ICEWS14_YEAR}-{text}", "%Y-%b-%d").toordinal() if text else NO_TIME
    except ValueError:
        return None


def _read_text_table(directory: Path, category: str, facts: dict[str, pa.Table]) -> pa.Table | None:
    """Return the text table of the "entities" or "relations" (`category`) that `facts` uses, or None."""
    codex_paths = (directory / category / "en" / f"{category}.json", directory / f"{category}.json")
    codex_path = next(filter(Path.exists, codex_paths), None)
    columns, read_text = (
        (("head", "tail"), _read_entity_text) if category == "entities" else (("relation",), _read_relation_text)
    )
    names, descriptions = _read_codex_text(codex_path) if codex_path else read_text(directory)
    if not (names or descriptions):
        return None
    # These files also cover the larger graphs that the benchmarks were cut from.
    used_ids = {id_ for table in facts.values() for column in columns for id_ in pc.unique(table[column]).to_pylist()}
    ids = sorted(used_ids & (names.keys() | descriptions.keys()))
    return make_text_table(ids, [names.get(id_, "") for id_ in ids], [descriptions.get(id_, "") for id_ in ids])


def _read_entity_text(directory: Path) -> tuple[TextById, TextById]:
    """Return the entities' names and descriptions."""
    names: TextById = {}
    descriptions: TextById = {}
    if (path := directory / "wordnet-mlj12-definitions.txt").exists():  # SimKGC: __stool_NN_2
        names = {id_: " ".join(sense.split("_")[:-2]) for id_, sense in _read_mapping(path).items()}
        descriptions = _read_mapping(path, 2)
    elif (path := directory / "FB15k_mid2name.txt").exists():  # SimKGC: "text"@en
        names = {id_: name.replace("_", " ") for id_, name in _read_mapping(path).items()}
        if (path := directory / "FB15k_mid2description.txt").exists():
            for id_, literal in _read_mapping(path).items():
                text = literal.removesuffix('"@en').removeprefix('"')
                descriptions[id_] = text.replace("\\n", " ").replace("\\t", " ").replace('\\"', '"')
    elif (path := directory / "entity2text.txt").exists():  # KG-BERT
        names = _read_mapping(path)
        if (path := directory / "entity2textlong.txt").exists():
            descriptions = _read_mapping(path)
        elif all(", " in text for text in names.values()):
            descriptions = {id_: text.partition(", ")[2] for id_, text in names.items()}
            names = {id_: text.partition(", ")[0] for id_, text in names.items()}
    elif (path := directory / "entity_strings.del").exists():  # LibKGE
        names = _read_mapping(path)
    elif (directory / "entity2id.txt").exists():  # KG-S2S: stool , NN , 2
        names = {
            id_: re.sub(r" , [A-Z]{2} , \d+$", "", value)
            for id_, value in _read_numbered_text(directory, "entity", "name").items()
        }
        descriptions = _read_numbered_text(directory, "entity", "description")
    return names, descriptions


def _read_relation_text(directory: Path) -> tuple[TextById, TextById]:
    path = next(filter(Path.exists, (directory / "relation2text.txt", directory / "relation_strings.del")), None)
    return _read_mapping(path) if path else _read_numbered_text(directory, "relation", "name"), {}


def _read_codex_text(path: Path) -> tuple[TextById, TextById]:
    content = parse_json(path)
    entries = content if isinstance(content, dict) else {}
    items = {id_: item for id_, item in entries.items() if isinstance(item, dict)}
    names, descriptions = (
        {id_: item.get(key) or "" for id_, item in items.items()} for key in ("label", "description")
    )
    for id_ in items:
        if not (isinstance(names[id_], str) and isinstance(descriptions[id_], str)):
            raise InputError(f"{path}: the label and the description of {id_!r} must be strings.")
    return names, descriptions


def _read_mapping(path: Path, column_index: int = 1) -> TextById:
    rows = read_rows(path, ReadOptions(separator="\t"))
    return dict(zip(rows.get_column(0).to_pylist(), rows.get_column(column_index).to_pylist(), strict=True))


def _read_numbered_text(directory: Path, category: str, field: str) -> TextById:
    """Return `field` by id, joining `<category>id2<field>.txt` and `<category>2id.txt` on their numbers."""
    if not (path := directory / f"{category}id2{field}.txt").exists():
        return {}
    text = _read_mapping(path)
    ids = _read_counted_rows(directory / f"{category}2id.txt")
    return {
        id_: text.get(value, "")
        for id_, value in zip(ids.get_column(0).to_pylist(), ids.get_column(1).to_pylist(), strict=True)
    }


def _read_counted_rows(path: Path) -> Rows:
    """Return the rows of a file separated by tabs or spaces, without a first line that is its row count."""
    rows = read_rows(path, ReadOptions(separator="\t" if b"\t" in read_prefix(path) else " "))
    if len(rows.first_row) > 1:
        return rows
    if rows.first_row != [str(len(rows) - 1)]:
        raise InputError(f"{path}, line 1: this must be the number of rows below it. The file may be truncated.")
    return rows[1:]


def _read_json_object(path: Path) -> dict[str, Any]:
    content = parse_json(path)
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold one JSON object.")
    return content
