"""`kgc collect`: the pruned paths around each query, as Parquet in the user's ids."""

from collections.abc import Mapping
from typing import Any

from kgc_ray.distributed.runner import open_runner
from kgc_ray.errors import InputError
from kgc_ray.io.load import load_graph
from kgc_ray.isolation import isolate_from_caller
from kgc_ray.models.cosign.collection import PATHS_SUBDIRECTORY, RULES_SUBDIRECTORY, export_paths
from kgc_ray.pipeline.locks import lock_output_directory
from kgc_ray.pipeline.recipe import read_overrides, resolve_recipe
from kgc_ray.pipeline.runs import resolve_persistent_directory
from kgc_ray.progress import show_logs
from kgc_ray.storage import Directory, PathLike, check_format_version

_MANIFEST_FILE = "collection.json"
_FORMAT_VERSION = 1  # the newest version of a collection that can be resumed


@isolate_from_caller()
def collect(
    graph: Any,
    out: PathLike,
    *,
    per_fact: bool = False,
    recipe: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    workers: int | None = None,
    address: str | None = None,
    force: bool = False,
) -> dict[str, Any]:
    """Write the pruned paths around each query as Parquet files. Calling again resumes an interrupted run.

    Args:
        graph: Anything that `load_graph` takes.
        out: The directory to write.
        per_fact: Whether to collect for each training fact, with that fact masked, instead of each distinct query.
        recipe: A YAML file or a bundled recipe's name, or several joined by `+`.
        settings: Values by setting name, as for `--set`. They override `recipe`.
        workers: Number of Ray workers. Without it and `address`, everything runs in this process.
        address: Address of the Ray cluster to join.
        force: Whether to replace a collection of another graph or other settings.

    Returns:
        The collection's manifest, with the directory of the Parquet files under `"paths"`.
    """
    show_logs()
    resolved_recipe = resolve_recipe(read_overrides(recipe, settings, method="cosign"))
    split_graph = load_graph(graph)
    directory = resolve_persistent_directory(out)
    manifest: dict[str, Any] = {
        "format_version": _FORMAT_VERSION,
        "data_hash": split_graph.compute_fingerprint(),
        "settings": resolved_recipe.cosign.paths.model_dump() | {"per_fact": per_fact, "seed": resolved_recipe.seed},
    }
    with lock_output_directory(directory), open_runner(workers, address) as runner:
        _prepare_directory(directory, manifest, force=force)
        manifest |= export_paths(split_graph, resolved_recipe, runner, directory, per_fact=per_fact)
        directory.write_json(_MANIFEST_FILE, manifest)
    return manifest | {"paths": str(directory / PATHS_SUBDIRECTORY)}


def _prepare_directory(directory: Directory, manifest: dict[str, Any], *, force: bool) -> None:
    """Keep a collection that matches `manifest`, or with `force` delete one that does not. Other files are an error."""
    if directory.has_file(_MANIFEST_FILE):
        stored = directory.read_json(_MANIFEST_FILE)
        check_format_version(directory, stored, _FORMAT_VERSION)
        if isinstance(stored, dict) and all(stored.get(name) == value for name, value in manifest.items()):
            return
        if not force:
            raise InputError(
                f"{directory} holds paths of another graph or other settings. Add --force to replace them."
            )
        for name in (PATHS_SUBDIRECTORY, RULES_SUBDIRECTORY):
            (directory / name).delete_tree()
    elif file_names := directory.list_files():
        raise InputError(f"{directory} holds {file_names[0]}, which is no part of a collection. Choose another --out.")
    directory.write_json(_MANIFEST_FILE, manifest)
