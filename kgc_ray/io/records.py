"""Readers for structured formats: Parquet, JSON, JSON Lines and in-memory tables."""

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from kgc_ray.errors import InputError
from kgc_ray.io.columns import TEXT_ALIASES, normalize_column_name
from kgc_ray.io.delimited import read_bytes, read_lines, read_text
from kgc_ray.io.options import MAX_IN_MEMORY_BYTES, ReadOptions
from kgc_ray.io.rows import Rows, require_memory

_BATCH_SIZE = 2**16  # maximum records held as Python objects
_JSON_BYTES_PER_VALUE = 85  # measured memory of one value of a document that is parsed whole
_CONTAINER_KEYS = ("elements", "graph", "graphs", "data")  # as in Cytoscape.js, JSON Graph Format and OBO Graphs
_JSON_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)  # 1e5 and 007.0 stay as they are written


def read_parquet(path: Path, options: ReadOptions) -> list[Rows]:
    """Return the table of the Parquet file `path`, with struct columns flattened."""
    try:
        file = pq.ParquetFile(path)
        header = Rows.from_table(path, file.schema_arrow.empty_table().flatten())
        blocks, row_count = [(cells, header.lines) for cells in header.cells.chunks], 0
        for batch in file.iter_batches(_BATCH_SIZE):
            rows = Rows.from_table(path, pa.table(batch).flatten())[len(header) :]
            blocks.append((rows.cells.combine_chunks(), rows.lines + row_count))
            row_count += len(batch)
        return [Rows.from_blocks(path, blocks, unit="row", is_headed=header.is_headed)]
    except MemoryError:  # Arrow's is also an `ArrowException`
        raise
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error} Export or copy it again.") from None


def read_json_lines(path: Path, options: ReadOptions) -> list[Rows]:
    """Return the table of the JSON Lines file `path`."""

    def iterate_records() -> Iterator[tuple[int, Any]]:
        for first_line, text in read_lines(path, options.encoding):
            for line_number, line in enumerate(text.split("\n"), first_line):
                if line.strip():
                    yield line_number, _decode_json(path, line, line_number)

    return [convert_records(path, iterate_records())]


def read_json(path: Path, options: ReadOptions) -> list[Rows]:
    """Return the tables of `path`: a list of records, or an object of lists like `{"nodes": […], "edges": […]}`."""
    content = parse_json(path, options.encoding)
    lists = _find_record_lists(content) if isinstance(content, dict) else {"": content}
    if _has_positional_links(lists):
        lists["nodes"] = [{"id": str(index)} | node for index, node in enumerate(lists["nodes"])]
    tables = [
        convert_records(path, enumerate(records, 1), part=name, unit="item")
        for name, records in lists.items()
        if isinstance(records, list)
    ]
    if not tables:
        raise InputError(f"{path} must hold a list of facts, or an object with lists of nodes and edges.")
    return tables


def _find_record_lists(document: dict[str, Any]) -> dict[str, list[Any]]:
    """Return the lists of records in `document` by key, or those of the one graph that it contains."""
    for key in _CONTAINER_KEYS:
        value = document.get(key)
        container = value[0] if isinstance(value, list) and len(value) == 1 else value
        if isinstance(container, dict) and any(isinstance(container.get(name), list) for name in ("edges", "links")):
            return {
                name: container[name] for name in ("nodes", "edges", "links") if isinstance(container.get(name), list)
            }
    lists = {name: items for name, items in document.items() if isinstance(items, list)}
    # Beside records, a list of strings has tags or a context.
    return {name: items for name, items in lists.items() if not all(isinstance(item, str) for item in items)} or lists


def _has_positional_links(lists: dict[str, Any]) -> bool:
    """Return whether the links of a D3 document refer to nodes that have no ids, by their positions."""
    nodes, links = lists.get("nodes", []), lists.get("links", [])
    id_names = set(TEXT_ALIASES["id"])
    if not all(isinstance(node, dict) and not id_names & set(map(normalize_column_name, node)) for node in nodes):
        return False
    positions = set(map(str, range(len(nodes))))
    return bool(nodes and links) and all(
        isinstance(link, dict) and {str(link.get("source")), str(link.get("target"))} <= positions for link in links
    )


def parse_json(path: Path, encoding: str = "utf-8") -> Any:
    """Return the content of the JSON file `path`, with numbers as strings."""
    remedy = (
        "Write it with one record per line, as `jq -c '.[]'` does. Write lists of nodes and edges to nodes.jsonl and "
        "edges.jsonl in one directory, as in `jq -c '.nodes[]'`."
    )
    check_json_memory(path, _JSON_BYTES_PER_VALUE, remedy)
    return _decode_json(path, read_text(path, encoding), 1)


def check_json_memory(path: Path, bytes_per_value: int, remedy: str) -> None:
    """Raise `InputError` with `remedy` unless memory holds the JSON file `path` at `bytes_per_value`, and its text."""
    estimated_bytes = 0
    for block in read_bytes(path, MAX_IN_MEMORY_BYTES):
        value_count = sum(map(block.count, (b",", b"{", b"[")))  # one of these precedes each value
        estimated_bytes += len(block) + value_count * bytes_per_value
    require_memory(path, estimated_bytes, remedy)


def convert_table(label: Path, source: Any) -> Rows:
    """Return the in-memory table `source`, such as a DataFrame or an Arrow table, as `Rows` that errors call `label`.

    A missing cell is an empty string and 7.0 is "7". A pandas index is a column if it has a name.
    """
    is_pandas = hasattr(source, "reset_index") and hasattr(source, "columns")
    if is_pandas:
        index_names = [name for name in source.index.names if name is not None and name not in source.columns]
        source = (source.reset_index(index_names) if index_names else source).reset_index(drop=True)
    try:
        return Rows.from_table(label, pa.table(source).flatten())
    except MemoryError:  # Arrow's is also an `ArrowException`
        raise
    except (TypeError, ValueError, OverflowError, pa.ArrowException) as error:
        if not is_pandas:
            raise InputError(f"Cannot read a {type(source).__name__} as a table of facts: {error}") from None
    # A column of Python objects may mix numbers and text.
    cells = source.astype(object).where(source.notna(), None)
    columns = [pa.array(map(format_cell, column), pa.string()) for _, column in cells.items()]
    return Rows.from_table(label, pa.table(columns, list(map(str, source.columns))))


def convert_records(path: Path, records: Iterable[tuple[int, Any]], **fields: Any) -> Rows:
    """Return (line number, record) pairs as `Rows` with the extra `fields`.

    A record is a list of cells, or a mapping whose keys become the header.
    """
    column_indices: dict[str, int] = {}

    def convert_record(line_number: int, record: Any) -> list[str]:
        try:
            if isinstance(record, list | tuple | np.ndarray):
                return list(map(format_cell, record))
            if isinstance(record, Mapping):
                text_by_index = {
                    column_indices.setdefault(key, len(column_indices)): text
                    for key, text in _flatten_record(record, "")
                }
                return [text_by_index.get(index, "") for index in range(len(column_indices))]
            remedy = "write a fact as an object with a head, a relation and a tail."
        except RecursionError:
            remedy = "this record nests too deeply. Flatten or remove its nested values."
        raise InputError(f"{path}, {fields.get('unit', 'line')} {line_number}: {remedy}")

    records, parts = iter(records), []
    while batch := list(islice(records, _BATCH_SIZE)):
        parts.append(
            Rows.from_lists(path, [convert_record(*pair) for pair in batch], [line_number for line_number, _ in batch])
        )
    parts.insert(0, Rows.from_lists(path, [list(column_indices)], [0]))
    blocks = [(rows.cells.chunk(0), np.asarray(rows.lines)) for rows in parts]
    return Rows.from_blocks(path, blocks, is_headed=bool(column_indices), **fields)


def _decode_json(path: Path, text: str, first_line: int) -> Any:
    try:
        return _JSON_DECODER.decode(text)
    except (json.JSONDecodeError, RecursionError) as error:
        line, reason = first_line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", "it nests too deeply")
        remedy = "Fix it. The file must hold one JSON value, or one record on each line."
        raise InputError(f"{path}, line {line}: this is not valid JSON ({reason}). {remedy}") from None


def _flatten_record(record: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flatten_record(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", format_cell(value)


def format_cell(value: Any) -> str:
    """Return `value` as the text of a cell. A missing value is empty, and the strings of a list are joined."""
    if isinstance(value, str):
        return value
    if isinstance(value, float | np.floating):  # workbooks store integers as floats; NaN is a missing value
        return "" if value != value else str(int(value)) if value.is_integer() else str(value)
    if isinstance(value, list | tuple):
        return ";".join(item for item in value if isinstance(item, str))
    return "" if value is None else json.dumps(value) if isinstance(value, bool) else str(value)
