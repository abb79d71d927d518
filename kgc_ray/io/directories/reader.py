"""Reads the tables of a file or a directory with their roles, and applies header files and id maps."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from kgc_ray.errors import InputError
from kgc_ray.graph.graph import SPLITS
from kgc_ray.io.columns import FACT_ALIASES, Header, normalize_column_name
from kgc_ray.io.directories.fact_layout import FactLayout
from kgc_ray.io.directories.header_files import pair_header_files
from kgc_ray.io.directories.id_maps import infer_map_kind
from kgc_ray.io.directories.selection import FACT_ROLES, RoleByPath, find_graph_files, get_stem, list_files
from kgc_ray.io.files import read_file
from kgc_ray.io.options import ReadOptions
from kgc_ray.io.roles import ParsedName, infer_role, strip_polarity
from kgc_ray.io.rows import Rows, check_memory

# Files that a Neo4j GDS export and RE-Net write beside their tables.
_METADATA_STEMS = ("graphinfo", "node-schema", "relationship-schema", "graph-property-schema", "stat")

TableWithRole = tuple[Rows, str | None]


def read_tables_with_roles(path: Path, options: ReadOptions, role: str | None = None) -> Iterator[TableWithRole]:
    """Yield each table of the file `path` with its role.

    `role`, that of the whole file, is the default and decides the split.
    """
    return _assign_roles(read_file(path, options), role, FactLayout(options, {}))


def read_directory(
    directory: Path, options: ReadOptions, *, require_role: bool = False
) -> tuple[Iterator[TableWithRole], bool]:
    """Return the tables of `directory` with their roles, read lazily, and whether there are several.

    Header files and id maps are applied to the tables that they describe. `require_role` is as for `find_graph_files`.
    """
    roles = find_graph_files(directory, require_role=require_role)
    if not roles and not require_role:
        raise InputError(f"{directory} holds no table. Add a train.tsv, or name the file that holds the facts.")
    tables = _read_files(directory, roles, options)
    if len(roles) != 1:
        return tables, True
    file_tables = list(tables)
    return iter(file_tables), len(file_tables) > 1


def _read_files(directory: Path, roles: RoleByPath, options: ReadOptions) -> Iterator[TableWithRole]:
    paths = list_files(directory)
    has_training_file = "train" in roles.values()
    headers = pair_header_files(paths, options)
    header_paths = {header.path for header in headers.values()}
    map_paths: dict[Path, dict[str, Path]] = {}
    for path in paths:
        if kind := infer_map_kind(path, has_training_file=has_training_file):
            map_paths.setdefault(path.parent, {}).setdefault(kind, path)
    layouts = {parent: FactLayout(options, paths_by_kind) for parent, paths_by_kind in map_paths.items()}
    default_layout = FactLayout(options, {})
    row_count = 0
    for path, role in sorted(roles.items(), key=lambda item: item[1] != "train"):
        if path in header_paths or ((headers or layouts) and get_stem(path) in _METADATA_STEMS):
            continue
        tables = [headers[path].read_data(path, options)] if path in headers else read_file(path, options)
        row_count += sum(map(len, tables))
        check_memory(directory, row_count, 0)
        if role is None and len(tables) == 1:
            _check_polarity(tables[0], options)
            if "negatives" in roles.values() and (name := strip_polarity(get_stem(path))) != get_stem(path):
                tables = [replace(tables[0], part=tables[0].part or name or "edges")]
        if role == "properties" and not has_training_file and not all(map(_is_long_table, tables)):
            role = None  # such as a node table of real estate: its header decides
        # A map applies to its directory and subdirectories, and to every file if no other directory has maps.
        fallback_layout = next(iter(layouts.values())) if len(layouts) == 1 else default_layout
        yield from _assign_roles(tables, role, next(filter(None, map(layouts.get, path.parents)), fallback_layout))


def _assign_roles(tables: list[Rows], file_role: str | None, layout: FactLayout) -> Iterator[TableWithRole]:
    for rows in tables:
        role = infer_role(rows.part)
        if file_role in (*SPLITS, "negatives") and role in (None, *SPLITS):
            role = file_role
        role = role or file_role
        yield layout.apply(rows) if role in FACT_ROLES else rows, role


def _check_polarity(rows: Rows, options: ReadOptions) -> None:
    """Raise `InputError` if the name of a file with a relation column may or may not mark its facts as false."""
    if not ParsedName.from_text(get_stem(rows.path)).has_negative_token:
        return
    indices = Header.find(rows, FACT_ALIASES, options).indices
    if indices.keys() >= {"head", "relation", "tail"} or (not indices and len(rows.first_row) > 2):
        raise InputError(
            f"{rows.path} could hold false facts or true ones. If they are false, rename it to "
            f"neg_{rows.path.name}. If they are true, give it a name without 'negative' or 'false'."
        )


def _is_long_table(rows: Rows) -> bool:
    names = set(map(normalize_column_name, rows.first_row))
    is_headed = rows.is_headed or "id" in names
    return "value" in names if is_headed else bool((rows.cell_counts == 3).all())
