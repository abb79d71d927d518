"""Downloads and caches public benchmarks from pinned commits, and verifies their hashes."""

import csv
import hashlib
import os
from importlib.resources import files
from pathlib import Path

from kgc_ray.errors import InputError
from kgc_ray.progress import log
from kgc_ray.storage import get_cache_directory

_DEFAULT_HOST = "https://raw.githubusercontent.com"


def _read_sources() -> list[dict[str, str]]:
    return list(csv.DictReader((files(__package__) / "datasets.tsv").read_text().splitlines(), delimiter="\t"))


def list_benchmark_names() -> list[str]:
    """Return the sorted names that `download_benchmark` accepts."""
    return sorted({source["graph"] for source in _read_sources()})


def download_benchmark(name: str) -> Path:
    """Return the cache directory with the original files of the benchmark `name`, downloading any that it lacks."""
    import pooch

    pooch.get_logger().setLevel("WARNING")
    directory = get_cache_directory() / "graphs" / name
    host = os.environ.get("KGC_DATA_MIRROR", _DEFAULT_HOST).rstrip("/")
    for source in _read_sources():
        path = directory / source["file"]
        if source["graph"] != name or _has_pinned_hash(path, source):
            continue
        url = f"{host}/{source['path']}"
        log.info(f"Downloading {url}")
        path.unlink(missing_ok=True)
        try:
            pooch.retrieve(url, None, path.name, directory)
        except OSError as error:
            raise InputError(
                f"Cannot download {url}: {error}\nOffline, give a directory that holds the graph."
            ) from None
        if not _has_pinned_hash(path, source):
            path.unlink()
            raise InputError(f"{url} is not the pinned file: its hash differs. Try again, or use another mirror.")
    return directory


def _has_pinned_hash(path: Path, source: dict[str, str]) -> bool:
    """Return whether `path` has the Git blob hash of `source`, and also its SHA-256 unless that is "-" (unknown)."""
    if not path.exists():
        return False
    content = path.read_bytes()
    git_hash = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    return git_hash == source["git_hash"] and source["sha256"] in ("-", hashlib.sha256(content).hexdigest())
