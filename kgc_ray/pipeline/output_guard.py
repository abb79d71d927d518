"""The check that keeps every command's output out of model directories."""

from kgc_ray.errors import SettingsError
from kgc_ray.io.load import is_model_directory
from kgc_ray.storage import Directory
from kgc_ray.storage.directory import SIDECAR_PREFIX


def check_outside_models(output: Directory, *, may_be_model: bool = False) -> None:
    """Raise `SettingsError` if the file or directory `output` is a model directory or lies inside one.

    `may_be_model=True` is for a command that replaces a model: only the ancestors of `output` are checked.
    """
    target = Directory(output.path) if output.is_local else output  # differs if `output` is a symbolic link
    directories = [*([] if may_be_model else [target]), *output.list_ancestors(), *target.list_ancestors()]
    for directory in {directory.path: directory for directory in directories}.values():
        is_sidecar = target.path.startswith(f"{directory.path}/{SIDECAR_PREFIX}")
        if not is_sidecar and is_model_directory(directory):
            raise SettingsError(
                f"The output path {output} is in the model directory {directory}, which may hold only the model's "
                "own files. Choose an --out outside that directory."
            )
