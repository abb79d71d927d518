"""The output and work_directory directories of a run, and the check that an unfinished run may be resumed."""

import os
import time
import uuid
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from kgc_ray.errors import ModelError, SettingsError
from kgc_ray.pipeline.output_guard import check_outside_models
from kgc_ray.pipeline.recipe import flatten_settings
from kgc_ray.progress import log
from kgc_ray.storage import Directory, PathLike

_WORK_SUFFIX = ".partial"
_RUN_FILE = "run.json"  # the identity of the run: its data's fingerprints and its settings


def make_run_directory(graph: str) -> Directory:
    """Return a unique directory below the runs directory, named after the GRAPH argument `graph`."""
    label = Path(graph).name.partition(".")[0] or "graph"
    directory = _get_runs_directory() / f"{label}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    log.info(f"Writing to {directory}. If this run is interrupted, give that as --out to resume it.")
    return directory


def resolve_persistent_directory(location: PathLike | Directory) -> Directory:
    """Return the directory at `location`.

    In a Ray job, whose working directory is temporary, a relative path is resolved against the runs directory.
    """
    if isinstance(location, Directory):
        return location
    path = os.path.expanduser(location)
    if "://" in path or os.path.isabs(path) or not _is_in_ray_working_directory():
        return Directory(location)
    directory = _get_runs_directory() / os.path.normpath(path)
    log.info(f"Using {directory} for {path}, since Ray deletes this job's working directory.")
    return directory


def resolve_persistent_file(location: str) -> tuple[Directory, str]:
    """Return the directory, as `resolve_persistent_directory` resolves it, and the name of the file at `location`.

    Raises `SettingsError` if the file would be written into a model directory.
    """
    path, separator, query = location.partition("?") if "://" in location else (location, "", "")
    parent, slash, name = path.rpartition("/")
    if "://" in path:
        if parent.endswith(":/") or "@" in name:
            Directory(location)  # rejects credentials in the URL, which the split or the message below would expose
        if parent.endswith(":/"):
            raise SettingsError(f"--out {path} names a bucket, not a file. Append a file name to it.")
        name = unquote(name)
    directory = resolve_persistent_directory((parent or slash or ".") + separator + query)
    check_outside_models(directory / name)
    return directory, name


def read_unfinished_run(output_directory: Directory) -> dict[str, Any] | None:
    """Return the identity of the unfinished run for `output_directory`, or None if it has no checkpoint."""
    work_directory = output_directory.get_sibling(_WORK_SUFFIX)
    file_names = work_directory.list_files()
    if file_names and _RUN_FILE not in file_names:
        raise ModelError(
            f"{work_directory} is in the way: training keeps its checkpoints there. Move it, or choose another --out."
        )
    return work_directory.read_json(_RUN_FILE) if any(name.endswith(".safetensors") for name in file_names) else None


def open_work_directory(output_directory: Directory, identity: dict[str, Any], *, force: bool) -> Directory:
    """Return the directory that holds the checkpoints for `output_directory` until the model is written.

    Its content is kept only if it has the same `identity`. Discarding another run's checkpoints requires `force`.
    """
    work_directory = output_directory.get_sibling(_WORK_SUFFIX)
    has_checkpoints = read_unfinished_run(output_directory) is not None
    stored_identity = (
        dict(flatten_settings(work_directory.read_json(_RUN_FILE))) if work_directory.has_file(_RUN_FILE) else {}
    )
    changed_names = [name for name, value in flatten_settings(identity) if stored_identity.get(name, value) != value]
    if changed_names:
        if has_checkpoints and not force:
            raise ModelError(
                f"{work_directory} holds an unfinished run that differs in: {', '.join(changed_names)}. "
                "Undo that to resume it, or add --force to start again."
            )
        work_directory.delete_tree()
    work_directory.write_json(_RUN_FILE, identity)
    return work_directory


def _get_runs_directory() -> Directory:
    return Directory(
        os.environ.get("KGC_RUNS") or (Path.home() / "kgc-runs" if _is_in_ray_working_directory() else "runs")
    )


def _is_in_ray_working_directory() -> bool:
    return "working_dir_files" in Path.cwd().parts
