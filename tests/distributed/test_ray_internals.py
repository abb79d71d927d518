"""Ray's private modules are used in one source file, which does not import Ray until it is called."""

import ast
import subprocess
import sys

import pytest

from tests.helpers import CHECKOUT


def find_private_ray_names(source):
    """Return the private dotted names below `ray` that `source` imports or accesses as attributes."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names.update(f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            names.add(ast.unparse(node))
    return {name for name in names if name.startswith("ray.") and any(map(is_private, name.split(".")))}


def is_private(name):
    return name == "internal_kv" or (name.startswith("_") and not name.endswith("__"))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import ray._raylet", True),
        ("from ray import _private", True),
        ("from ray.experimental import internal_kv", True),
        ("from ray.train.torch.config import _TorchBackend", True),
        ("def get_error():\n    from ray.train.v2._internal import exceptions", True),
        ("ray._private.worker.global_worker", True),
        ("from ray.train.torch import TorchConfig; ray.__version__; from other import _name", False),
    ],
)
def test_scan_detects_private_names(source, expected):
    assert bool(find_private_ray_names(source)) == expected


def test_only_ray_internals_uses_private_ray_names():
    paths = [path for package in ("kgc_ray", "jobs") for path in (CHECKOUT / package).rglob("*.py")]
    actual = [path for path in paths if find_private_ray_names(path.read_bytes())]
    assert actual == [CHECKOUT / "kgc_ray/distributed/ray_internals.py"]


def test_importing_the_session_module_loads_neither_ray_nor_torch():
    script = "import sys, kgc_ray.distributed.session; print(sorted({'ray', 'torch'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True, cwd=CHECKOUT) == "[]\n"
