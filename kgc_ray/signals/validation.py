"""Checks of what a signal's methods return. Each raises `ModelError` with the names of the signal and the array."""

import re

import numpy as np

from kgc_ray.errors import ModelError

_ARRAY_NAME = re.compile(r"[a-z][a-z0-9_]*")
_MAX_MAGNITUDE = 30_000  # training examples store these values and their differences as float16
_REAL_DTYPE_KINDS = "biuf"


def validate_output_type(signal_name: str, output: object, expected_type: type) -> None:
    """Check that `output`, the result of `score_queries`, is an `expected_type`."""
    if not isinstance(output, expected_type):
        raise ModelError(
            f"Signal {signal_name!r}: score_queries returned {type(output).__name__}; "
            f"expected a {expected_type.__name__}."
        )


def validate_parameters(signal_name: str, parameters: object) -> dict[str, np.ndarray]:
    """Return `parameters`, the result of `fit`, after checking that they are named arrays with no NaN."""
    arrays = _check_named_arrays(signal_name, "parameter", parameters)
    for name, array in arrays.items():
        if array.dtype.kind == "f" and array.size and np.isnan(array.min()):
            raise ModelError(f"Signal {signal_name!r}: parameter {name!r} contains NaN after fit.")
    return arrays


def validate_dense_scores(
    signal_name: str, dense_scores: object, query_count: int, entity_count: int
) -> dict[str, np.ndarray]:
    """Return `dense_scores` as writable float32 arrays, each [query_count or 1, entity_count]."""
    arrays = _check_named_arrays(signal_name, "dense score", dense_scores)
    if not arrays:
        raise ModelError(f"Signal {signal_name!r}: dense_scores is empty; its first entry is the signal's own score.")
    for name, array in arrays.items():
        subject = f"Signal {signal_name!r}: dense score {name!r}"
        if array.shape not in ((query_count, entity_count), (1, entity_count)):
            raise ModelError(
                f"{subject} has shape {array.shape}; expected [queries or 1, entities], with queries={query_count} "
                f"and entities={entity_count}."
            )
        _check_range(subject, array)
    return {name: np.require(array, np.float32, ["C", "W"]) for name, array in arrays.items()}


def validate_features(signal_name: str, compute_features: object, candidates: np.ndarray) -> dict[str, np.ndarray]:
    """Return `compute_features(candidates)`, each array of which must be [queries or 1, k or 1]."""
    if not callable(compute_features):
        raise ModelError(f"Signal {signal_name!r}: compute_features must be a function of the candidate indices.")
    arrays = _check_named_arrays(signal_name, "feature", compute_features(candidates))
    query_count, candidate_count = candidates.shape
    for name, array in arrays.items():
        subject = f"Signal {signal_name!r}: feature {name!r}"
        if array.ndim != 2 or array.shape[0] not in (query_count, 1) or array.shape[1] not in (candidate_count, 1):
            raise ModelError(
                f"{subject} has shape {array.shape}; expected [queries or 1, k or 1], with queries={query_count} "
                f"and k={candidate_count}."
            )
        _check_range(subject, array)
    return arrays


def _check_named_arrays(signal_name: str, role: str, arrays: object) -> dict[str, np.ndarray]:
    if not isinstance(arrays, dict):
        raise ModelError(
            f"Signal {signal_name!r}: expected a dict from each {role} name to its array; got {type(arrays).__name__}."
        )
    for name, array in arrays.items():
        if not (isinstance(name, str) and _ARRAY_NAME.fullmatch(name)):
            raise ModelError(f"Signal {signal_name!r}: {role} name {name!r} is not snake_case.")
        if not (isinstance(array, np.ndarray) and array.dtype.kind in _REAL_DTYPE_KINDS):
            actual = f"dtype {array.dtype}" if isinstance(array, np.ndarray) else type(array).__name__
            raise ModelError(
                f"Signal {signal_name!r}: {role} {name!r} must be a NumPy array of real numbers or booleans; "
                f"got {actual}."
            )
    return arrays


def _check_range(subject: str, array: np.ndarray) -> None:
    # min and max propagate NaN, for which both comparisons are false.
    if array.size and not (float(array.min()) >= -_MAX_MAGNITUDE and float(array.max()) <= _MAX_MAGNITUDE):
        raise ModelError(
            f"{subject} contains NaN, infinity or a magnitude above {_MAX_MAGNITUDE:,}. "
            "Return finite values, and take the logarithm of large counts."
        )
