"""Selects the files of a directory that hold a graph, and infers the role of each from its path."""

import re
from pathlib import Path

from kgc_ray.errors import InputError
from kgc_ray.graph.graph import SPLITS
from kgc_ray.io.directories.id_maps import infer_map_kind
from kgc_ray.io.files import TABLE_SUFFIXES, match_reader_by_content, strip_compression_suffix
from kgc_ray.io.roles import ParsedName, infer_role
from kgc_ray.progress import log

_NOT_DATA = re.compile(r"[._]|~\$|readme|metanodes\.|(licen[cs]es?|changelog)(\b.*\.txt)?$", re.IGNORECASE)
FACT_ROLES = (None, *SPLITS, "negatives")
_LIBKGE_SUFFIX = ".del"
_MAX_LISTED_FILES = 5  # in one message

RoleByPath = dict[Path, str | None]


def find_graph_files(directory: Path, *, require_role: bool = False) -> RoleByPath:
    """Return the table files below `directory`, each with the role that its name or its subdirectory's name implies.

    Files without a role are skipped if a training file exists or `require_role` is set. Id maps are not tables.
    """
    paths = list_files(directory)
    tables = [
        path
        for path in paths
        if strip_compression_suffix(path).suffix in TABLE_SUFFIXES or path.name.startswith("part-")
    ]
    roles = {
        path: _infer_file_role(path.relative_to(directory))
        for path in tables
        if not infer_map_kind(path, has_training_file=False)
    }
    if not any(_may_hold_facts(path.relative_to(directory), role) for path, role in roles.items()):
        roles |= {path: _infer_file_role(path.relative_to(directory)) for path in filter(_is_graph_file, paths)}
    if (directory / "train2id.txt").exists():  # every fact file of OpenKE has that layout's own order of columns
        roles = {path: role for path, role in roles.items() if role != "negatives"}
    if "train" not in roles.values():  # LibKGE keeps the files that it numbered beside its own
        numbered = [path for path in paths if strip_compression_suffix(path).suffix == _LIBKGE_SUFFIX]
        roles |= {path: role for path in numbered if (role := _infer_file_role(path.relative_to(directory)))}
    if not require_role:
        roles |= _infer_affixed_roles(directory, roles)
    if require_role or "train" in roles.values():
        roles = _select_files_with_roles(directory, roles, is_benchmark=require_role)
    has_training_file = "train" in roles.values()
    roles = {
        path: role for path, role in roles.items() if not infer_map_kind(path, has_training_file=has_training_file)
    }
    path_by_stem: dict[tuple[Path, str], Path] = {}
    for path in roles:
        if (other := path_by_stem.setdefault((path.parent, get_stem(path).lower()), path)) != path:
            raise InputError(f"{path.parent} holds both {other.name} and {path.name}. Keep only one of them.")
    return roles


def _may_hold_facts(relative_path: Path, role: str | None) -> bool:
    qualifier = _parse_path(relative_path).qualifier
    return role in SPLITS or (role is None and not (qualifier and infer_role(qualifier[-1])))


def _is_graph_file(path: Path) -> bool:
    """Return whether `path` holds a graph although its suffix, such as .xml, is not among `TABLE_SUFFIXES`."""
    name = strip_compression_suffix(path)
    if name.suffix == ".xml":
        return match_reader_by_content(path) is not None
    return name.suffix == ".sif" or (not name.suffix and infer_role(name.stem) in SPLITS)


def list_files(directory: Path) -> list[Path]:
    """Return the files below `directory` in order, without hidden files and documentation."""
    return [
        path
        for path in sorted(directory.rglob("*"))
        if path.is_file() and not any(map(_NOT_DATA.match, path.relative_to(directory).parts))
    ]


def get_stem(path: Path) -> str:
    """Return the name of `path` without its format's and its compression's suffixes."""
    return path.name[: len(strip_compression_suffix(path).stem)]


def _parse_path(relative_path: Path) -> ParsedName:
    return ParsedName.from_text(str(relative_path.with_name(get_stem(relative_path))))


def _infer_file_role(relative_path: Path) -> str | None:
    names = [*relative_path.parent.parts, get_stem(relative_path)]
    if "negatives" in map(infer_role, names):
        return "negatives"
    return infer_role(names[0] if len(names) == 1 else Path(names[0]).stem)


def _infer_affixed_roles(directory: Path, roles: RoleByPath) -> RoleByPath:
    """Return the roles of the files whose paths have a split among other tokens, and of their tables of entities.

    `train_edges.csv` is a split. `boats_train.csv` is one only beside another, such as `boats_test.csv`, because
    `train_stations.csv` and `lab_test.csv` are not.
    """
    names = {path: _parse_path(path.relative_to(directory)) for path, role in roles.items() if role is None}
    groups: dict[tuple[str, ...], RoleByPath] = {}
    for path, name in names.items():
        if name.split and name.split not in roles.values():
            groups.setdefault(name.qualifier, {})[path] = name.split
    if "train" in roles.values():
        return groups.get((), {})
    groups = {
        qualifier: group
        for qualifier, group in groups.items()
        if "train" in group.values() and (not qualifier or len(set(group.values())) > 1)
    }
    if len(groups) > 1:
        train_paths = [next(path for path in group if group[path] == "train") for group in groups.values()]
        raise InputError(
            f"{directory} holds several training splits: {_format_paths(directory, train_paths)}. If they are separate "
            "graphs, give a directory with one of them. If they are parts of one graph, move the files to "
            "subdirectories named train, valid and test."
        )
    if not groups:
        return {}
    [(qualifier, affixed_roles)] = groups.items()
    for path, name in names.items():
        role = infer_role(name.qualifier[-1]) if name.qualifier else None
        if role == "entities" or (role and name.qualifier[:-1] == qualifier):
            affixed_roles.setdefault(path, role)
    return affixed_roles


def _select_files_with_roles(directory: Path, roles: RoleByPath, *, is_benchmark: bool) -> RoleByPath:
    """Return the files of `roles` that have a role, and log those that are skipped although they may hold facts."""
    has_exact_names = any(infer_role(get_stem(path)) == "train" for path in roles) or (directory / "train").is_dir()
    skipped_paths = [
        path
        for path, role in roles.items()
        if not (role or is_benchmark or infer_map_kind(path, has_training_file=True))
        and (not has_exact_names or _parse_path(path.relative_to(directory)).split)
    ]
    if skipped_paths:
        log.warning(
            f"Not read from {directory}: {_format_paths(directory, skipped_paths)}. To read a file as a split, move it "
            "to a subdirectory named train, valid or test; to read it as entities, name it entities."
        )
    # In the benchmarks, entities.txt lists ids, and entities.json is read with its layout.
    return {
        path: role
        for path, role in roles.items()
        if role and (role in FACT_ROLES or strip_compression_suffix(path).suffix not in (".txt", ".json"))
    }


def _format_paths(directory: Path, paths: list[Path]) -> str:
    names = ", ".join(str(path.relative_to(directory)) for path in paths[:_MAX_LISTED_FILES])
    return names + (f" and {len(paths) - _MAX_LISTED_FILES:,} more" if len(paths) > _MAX_LISTED_FILES else "")
