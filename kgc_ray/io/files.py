"""Reads one file into tables of rows, with the reader that its suffix and its content select."""

import re
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from kgc_ray.errors import InputError
from kgc_ray.graph.graph import SPLITS
from kgc_ray.io.columns import check_named_columns, collect_header_names
from kgc_ray.io.delimited import read_prefix, read_rows
from kgc_ray.io.options import DEFAULT_READ_OPTIONS, ReadOptions
from kgc_ray.io.roles import infer_role
from kgc_ray.io.rows import Rows

COMPRESSION_SUFFIXES = (".gz", ".bz2", ".zst")
DELIMITED_SUFFIXES = (".tsv", ".csv", ".txt", ".tab")
_READERS = {  # "module.function": suffixes. Each module is imported on first use.
    "records.read_parquet": (".parquet", ".pq"),
    "workbooks.read_workbook": (".xlsx", ".xlsm", ".xls", ".ods"),
    "records.read_json_lines": (".jsonl", ".ndjson"),
    "records.read_json": (".json",),
    "obo.read_obo": (".obo",),
    "graphml.read_graphml": (".graphml",),
    "rdf.reader.read_rdf": (".nt", ".ttl", ".n3", ".nq", ".trig", ".rdf", ".owl", ".jsonld"),
}
_N_TRIPLES_PATTERN = rb"(?:#.*\n\s*)*(?:<[^>\n]*>|_:\S+)\s+<[^>\n]*>\s+[<\"_].*\s\.[ \t\r]*\n"
# Suffixes that several formats share: (pattern for the start of the file, reader). The first match decides.
_READERS_BY_CONTENT = {
    **{suffix: [(_N_TRIPLES_PATTERN, "rdf.reader.read_rdf")] for suffix in (".txt", ".tsv", "")},
    ".jsonl": [(rb"\[\s*\{", "records.read_json")],  # an array of records
    ".json": [
        (rb"(?:\{.*\}|\[.*\])[ \t\r]*\n\s*[\[{]", "records.read_json_lines"),  # no comma between two values
        # JSON-LD, unless it is a list of edges with a context
        (rb'(?s)(?!.*"(?:edges|links)"\s*:\s*\[)(?:.*?"@(?:context|graph)"\s*:)', "rdf.reader.read_rdf"),
        (
            rb'\[\s*\{\s*"@id"\s*:\s*"[^"]*"\s*,\s*"(?:@type"\s*:\s*\[|https?://)',
            "rdf.reader.read_rdf",
        ),  # expanded JSON-LD
    ],
    ".xml": [(rb"(?s).*?<(?:\w+:)?graphml\b", "graphml.read_graphml"), (rb"(?s).*?<\w+:RDF\b", "rdf.reader.read_rdf")],
}
# The files that are always read from a directory.
TABLE_SUFFIXES = (*DELIMITED_SUFFIXES, *(suffix for suffixes in _READERS.values() for suffix in suffixes))


def strip_compression_suffix(path: Path) -> Path:
    """Return the lowercase file name of `path` without a compression suffix."""
    name = Path(path.name.lower())
    return name.with_suffix("") if name.suffix in COMPRESSION_SUFFIXES else name


def read_file(path: Path, options: ReadOptions = DEFAULT_READ_OPTIONS) -> list[Rows]:
    """Return every table of `path`. A file with an unknown suffix is read as delimited text."""
    if path.suffix.lower() in (".zip", ".tar", ".tgz", ".7z", ".xz") or strip_compression_suffix(path).suffix == ".tar":
        raise InputError(f"{path} is an archive. Unpack it, and give the directory or the file in it.")
    try:
        if reader := _select_reader(path):
            module, function = reader.rsplit(".", 1)
            read: Callable[[Path, ReadOptions], list[Rows]] = getattr(import_module(f"kgc_ray.io.{module}"), function)
            return read(path, options)
        return [read_rows(path, options)]
    except MemoryError:
        pass  # leaving the handler releases the traceback, which references all that was read
    raise InputError(
        f"{path} does not fit in the available memory. Allow more memory, or remove unneeded rows and columns."
    )


def _select_reader(path: Path) -> str | None:
    """Return the "module.function" that reads `path`, or None for delimited text."""
    suffix = strip_compression_suffix(path).suffix
    if reader := match_reader_by_content(path):
        return reader
    if suffix == ".xml":
        raise InputError(f"{path} is neither GraphML nor RDF/XML. Export the graph as one of those, or as CSV.")
    return next((reader for reader, suffixes in _READERS.items() if suffix in suffixes), None)


def match_reader_by_content(path: Path) -> str | None:
    """Return the "module.function" that the start of `path` selects, if several formats share its suffix."""
    candidates = _READERS_BY_CONTENT.get(strip_compression_suffix(path).suffix, []) if path.is_file() else []
    prefix = read_prefix(path) if candidates else b""
    return next((reader for pattern, reader in candidates if re.match(pattern, prefix)), None)


def read_table(path: Path, options: ReadOptions = DEFAULT_READ_OPTIONS) -> Rows:
    """Return the only table of `path`, ignoring tables of text and types. Raises `InputError` if it has several."""
    tables = [rows for rows in read_file(path, options) if infer_role(rows.part) in (None, *SPLITS)]
    if len(tables) > 1:
        raise InputError(
            f"{path} holds several tables: {', '.join(rows.part for rows in tables)}. Keep one, or add --sheet."
        )
    rows = tables[0] if tables else Rows.from_blocks(path, [])
    check_named_columns(options, collect_header_names(rows))
    return rows
