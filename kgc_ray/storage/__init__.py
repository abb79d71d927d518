"""Directories on a local disk or an object store, with atomic writes."""

from kgc_ray.storage.directory import Directory, PathLike, check_format_version
from kgc_ray.storage.local_files import get_cache_directory, replace_atomically

__all__ = ["Directory", "PathLike", "check_format_version", "get_cache_directory", "replace_atomically"]
