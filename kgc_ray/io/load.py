"""Loads a graph from a name, a path, a URL or an in-memory object."""

import gc
import os
import tempfile
import traceback
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgc_ray.errors import InputError
from kgc_ray.graph.graph import SPLITS, SplitGraph
from kgc_ray.io.build_graph import build_split_graph
from kgc_ray.io.datasets import download_benchmark, list_benchmark_names
from kgc_ray.io.directories import benchmarks
from kgc_ray.io.directories.reader import read_directory, read_tables_with_roles
from kgc_ray.io.graphml import convert_networkx_graph
from kgc_ray.io.merge_tables import GraphTables, merge_tables
from kgc_ray.io.options import DEFAULT_READ_OPTIONS, ReadOptions
from kgc_ray.io.records import convert_records, convert_table
from kgc_ray.io.rows import Rows
from kgc_ray.io.unify_ids import unify_ids
from kgc_ray.progress import log
from kgc_ray.storage import Directory

_PLACES_DIRECTORY = Path(__file__).parent / "places"

TablesWithRoles = Iterable[tuple[Rows, str | None]]


def load_graph(
    source: Any, *, entities: Any = None, properties: Any = None, negatives: Any = None, **options: Any
) -> SplitGraph:
    """Load a graph. Facts that come without splits are split.

    Args:
        source: `places`, a benchmark's name, a file, a directory, a networkx graph, or a table or list of facts.
        entities: A file or table of ids, names, descriptions and types. Its other columns become properties.
        properties: A file or table with the columns id, property and value.
        negatives: A file or table of facts that are known to be false.
        **options: `columns`, `date_format`, `encoding`, `separator`, `sheet` and `split_by`.

    Returns:
        The graph with its splits, properties and negative facts.

    Raises:
        InputError: An input is malformed or ambiguous, or does not fit in memory.
    """
    if isinstance(source, SplitGraph):
        if options or any(item is not None for item in (entities, properties, negatives)):
            raise InputError("This graph is already loaded. Give `load_graph` its options along with its facts.")
        return source
    parsed = ReadOptions.parse(options)
    name = describe_source(source)
    with convert_memory_errors(name):
        tables = unify_ids(read_tables(source, entities, parsed, properties=properties, negatives=negatives))
        graph = build_split_graph(tables, name, by_date=parsed.split_by == "date")
    _warn_about_rounded_ids(graph, name)
    for item, result in ((properties, graph.entities.properties), (negatives, graph.negatives)):
        if item is not None and not result:
            raise InputError(
                f"{describe_source(item)} has no row that applies to the graph. Write the graph's ids, such as "
                f"{graph.entities.table['id'][0].as_py()!r}, as id, property, value for --properties. For --negatives, "
                "write them as facts that the graph lacks, with times only if its facts have times."
            )
    return graph


@contextmanager
def convert_memory_errors(source: str) -> Iterator[None]:
    """Raise an `InputError` that names `source` if the block runs out of memory, in Python, NumPy or Arrow."""
    try:
        yield
    except (MemoryError, pa.ArrowException) as error:
        # Under an address-space limit, Arrow may fail to allocate a thread's stack instead of a buffer.
        if not isinstance(error, MemoryError) and "Failed to launch worker thread" not in str(error):
            raise
        traceback.clear_frames(error.__traceback__)  # frees the tables that were read
        raise InputError(
            f"{source} does not fit in memory. Use a machine with more memory, or a subset of the facts."
        ) from None


def is_model_directory(directory: Directory) -> bool:
    """Return whether `directory` holds a model, whose Parquet files store indices and must not be read as ids."""
    try:
        return directory.has_file("manifest.json") and directory.has_file("calibration.safetensors")
    except OSError:  # credentials may be limited to a prefix below `directory`
        return False


def describe_source(source: Any) -> str:
    """Return the name of `source` for messages: its path, or its type."""
    return str(source) if _is_path(source) else f"The {type(source).__name__}"


def read_tables(
    source: Any,
    entities: Any = None,
    options: ReadOptions = DEFAULT_READ_OPTIONS,
    known_ids: pa.ChunkedArray | None = None,
    *,
    properties: Any = None,
    negatives: Any = None,
) -> GraphTables:
    """Return the tables of the inputs, which are as for `load_graph`, without indexing or splitting them.

    `known_ids` has the entity ids of an existing graph if the tables are an update to it.
    """
    with ExitStack() as cleanup:
        if gc.isenabled():  # each collection would traverse all rows read so far, which have no cycles
            gc.disable()
            cleanup.callback(gc.enable)
        source, entities, properties, negatives = (
            cleanup.enter_context(_open_local_path(item)) if _is_path(item) else item
            for item in (source, entities, properties, negatives)
        )
        directory = source if isinstance(source, Path) and source.is_dir() else None
        if directory and is_model_directory(Directory(directory)):
            raise InputError(
                f"{directory} is a model, where a graph is expected. `kgc export MODEL --facts` writes its facts, and "
                "`kgc train MODEL` takes neither --entities nor options for reading files."
            )
        benchmark_facts = benchmarks.read_benchmark_facts(directory) if directory else None
        source_tables, has_multiple_tables = _read_source(source, options, require_role=benchmark_facts is not None)
        extra_inputs = {"user_entities": entities, "properties": properties, "negatives": negatives}
        tables = merge_tables(
            chain(source_tables, *(_read_with_role(item, role, options) for role, item in extra_inputs.items())),
            options,
            has_multiple_tables=has_multiple_tables,
            known_ids=known_ids,
        )
        if directory:
            tables = benchmarks.add_benchmark_text(replace(tables, facts=benchmark_facts or tables.facts), directory)
            _warn_about_unread_text(directory, tables)
        return tables


def _read_with_role(source: Any, role: str, options: ReadOptions) -> TablesWithRoles:
    """Yield the tables of `source`, the value of `--entities`, `--properties` or `--negatives`, with that `role`.

    Of an input with several tables, such as an RDF file, those whose own role does not suit the option are skipped.
    """
    if source is None:
        return
    tables, has_multiple_tables = _read_source(source, options.model_copy(update={"sheet": None}))
    for rows, own_role in tables:
        if not has_multiple_tables or own_role == role:
            yield rows, role
        elif role == "user_entities":
            yield rows, own_role if own_role in ("properties", "negatives", "relations", "types") else role
        elif own_role in (None, *SPLITS) and (role == "negatives" or rows.part != "facts"):
            yield rows, role


def _warn_about_rounded_ids(graph: SplitGraph, source: str) -> None:
    ids = graph.entities.table["id"]
    if len(rounded_ids := ids.filter(pc.match_substring_regex(ids, r"^\d(?:[.,]\d+)?[eE]\+\d\d$"))):
        log.warning(
            f"{source} has {len(rounded_ids):,} id(s) in exponent notation, such as {rounded_ids[0].as_py()!r}. If a "
            "spreadsheet or a column of floats rounded them, several entities share one id: export the ids as text."
        )


def _warn_about_unread_text(directory: Path, tables: GraphTables) -> None:
    for role in ("entities", "relations", "types"):
        for path in (directory / f"{role}.txt", directory / f"{role}.json"):
            if getattr(tables, role) is None and path.exists():
                log.warning(f"{path} is not read. If it holds a table of {role}, save it as {role}.tsv.")


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


@contextmanager
def _open_local_path(source: Any) -> Iterator[Path]:
    """Yield a local path for `source`, which is downloaded first if it is a URL or a benchmark's name."""
    name = os.fspath(source)
    if "://" in name:
        with tempfile.TemporaryDirectory() as temporary_directory:
            path = Directory(name).download_path(Path(temporary_directory))
            try:
                yield path
            except InputError as error:
                raise InputError(str(error).replace(str(path), name.partition("?")[0].rstrip("/"))) from None
    elif (path := Path(name).expanduser()).exists():
        yield path
    elif name == "places" or name.lower() in list_benchmark_names():
        yield _PLACES_DIRECTORY if name == "places" else download_benchmark(name.lower())
    else:
        names = ", ".join(["places", *list_benchmark_names()])
        raise InputError(f"There is no file or directory {name}. Give one, or one of these names: {names}.")


def _read_source(source: Any, options: ReadOptions, *, require_role: bool = False) -> tuple[TablesWithRoles, bool]:
    """Return the tables of `source` with their roles, and whether there are several. Directories are read lazily."""
    label = Path(describe_source(source))
    if isinstance(source, Path) and source.is_dir():
        return read_directory(source, options, require_role=require_role)
    if isinstance(source, Path):
        tables = list(read_tables_with_roles(source, options))
    elif hasattr(source, "is_multigraph"):
        tables = list(zip(convert_networkx_graph(label, source), ("entities", None), strict=True))
    elif isinstance(source, list | tuple | set) or (isinstance(source, np.ndarray) and source.ndim == 2):
        tables = [(convert_records(label, enumerate(source, 1), unit="item"), None)]
    else:
        tables = [(convert_table(label, source), None)]
    return tables, len(tables) > 1
