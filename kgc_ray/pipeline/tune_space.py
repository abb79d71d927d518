"""Search spaces: the values that `kgc tune` may give each setting."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import yaml
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from pydantic import ValidationError, model_validator

from kgc_ray.errors import SettingsError
from kgc_ray.io.delimited import read_text
from kgc_ray.models.context import Overrides
from kgc_ray.pipeline.recipe import check_overrides_apply, flatten_settings, read_overrides, resolve_recipe
from kgc_ray.settings import Settings, format_validation_error
from kgc_ray.storage import PathLike

SearchSpace = dict[str, BaseDistribution]  # by dotted setting name

_FIXED_SETTINGS = ("method", "seed")
_SYNTAX = "Give a list of values, like [64, 128], or a range, like {low: 0.001, high: 0.1, log: true}."


class _Range(Settings):
    low: float
    high: float
    log: bool = False
    step: float | None = None

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.low >= self.high:
            raise ValueError(f"low={self.low:g} must be below high={self.high:g}")
        return self


def read_space_file(path: PathLike) -> dict[str, Any]:
    """Return the entries of the YAML file at `path`, for `parse_search_space`."""
    if not os.path.isfile(path):
        raise SettingsError(f"There is no search space file {path}. Give a YAML file of `setting: values` lines.")
    try:
        entries = yaml.safe_load(read_text(Path(path)))
    except (yaml.YAMLError, RecursionError) as error:
        raise SettingsError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not (isinstance(entries, dict) and entries):
        raise SettingsError(f"{path} must hold `setting: values` lines. {_SYNTAX}")
    return entries


def parse_search_space(entries: Mapping[str, Any], overrides: Overrides) -> SearchSpace:
    """Return the space of `entries`, whose keys are as for `--set`. `overrides` are the settings of every trial.

    Raises:
        SettingsError: If a setting is unknown or another method's, or rejects a listed value or an end of its range.
    """
    method = resolve_recipe(overrides).method
    space: SearchSpace = {}
    for key, entry in entries.items():
        try:
            if isinstance(entry, Mapping):
                bounds = _Range.model_validate(entry)
                name, (low, high) = _resolve_values(key, [bounds.low, bounds.high], method)
                space[name] = (
                    IntDistribution(low, high, bounds.log, int(bounds.step or 1))
                    if isinstance(low, int)
                    else FloatDistribution(low, high, bounds.log, bounds.step)
                )
            elif isinstance(entry, list | tuple) and entry:
                name, values = _resolve_values(key, list(entry), method)
                space[name] = CategoricalDistribution(list(dict.fromkeys(values)))
            else:
                raise SettingsError(f"Got {entry!r}. {_SYNTAX}")
        except ValidationError as error:
            raise SettingsError(f"Search space of {key}: {format_validation_error(error)}. {_SYNTAX}") from None
        except (SettingsError, ValueError, TypeError) as error:
            raise SettingsError(f"Search space of {key}: {error}") from None
    return space


def normalize_overrides(overrides: Overrides) -> Overrides:
    """Return `overrides` with each value converted to its setting's type."""
    values = dict(flatten_settings(resolve_recipe(overrides).model_dump(mode="json")))
    return {name: values[name] for name in overrides}


def _resolve_values(key: str, values: list[Any], method: str) -> tuple[str, list[Any]]:
    """Return the dotted name of the setting `key`, and `values` in its type."""
    if key in _FIXED_SETTINGS:
        raise SettingsError(f"It cannot be searched. Give it as --{key}.")
    assignments = [read_overrides(None, {key: value}, method=method) for value in values]
    check_overrides_apply(assignments[0], method)
    (name,) = assignments[0].keys() - {"method"}
    return name, [normalize_overrides(assignment)[name] for assignment in assignments]
