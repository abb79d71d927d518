"""The registry of methods. A method's module is imported on first use, so listing the names is instant."""

import pkgutil
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kgc_ray.models.base import Method

DEFAULT_METHOD = "fused"

# The value of `--method` -> its subclass of `Method`, as "module:class".
METHODS = {
    "fused": "kgc_ray.models.fused.method:FusedMethod",
    "kermit": "kgc_ray.models.kermit.method:KermitMethod",
    "cosign": "kgc_ray.models.cosign.method:CosignMethod",
}


def list_method_names() -> list[str]:
    """Return the names of all methods, with the default first."""
    return list(METHODS)


@cache
def get_method(name: str) -> "Method[Any]":
    """Return the method that is registered as `name`. Raises `KeyError` if there is none."""
    method: Method[Any] = pkgutil.resolve_name(METHODS[name])(name)
    return method


def list_methods() -> list["Method[Any]"]:
    """Return all methods, with the default first."""
    return [get_method(name) for name in METHODS]
