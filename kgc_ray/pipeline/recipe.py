"""Recipes: all settings of a run, from defaults, YAML files and `KEY=VALUE` overrides."""

import difflib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, get_args

import yaml
from pydantic import Field, create_model

from kgc_ray.errors import SettingsError
from kgc_ray.io.delimited import read_text
from kgc_ray.llm.settings import LlmSettings
from kgc_ray.models.context import BaseRecipe, Overrides
from kgc_ray.models.kermit.settings import EnrichmentSettings
from kgc_ray.models.registry import DEFAULT_METHOD, get_method, list_method_names, list_methods
from kgc_ray.storage import PathLike

LLM_SETTINGS_KEYS = ("enrichment", "llm")  # the groups that belong to no method
_MAX_NESTING_DEPTH = 32  # of a settings tree, which may come from an untrusted file
_MIN_SUGGESTION_SIMILARITY = 0.3  # difflib's ratio between an unknown key and a setting that is suggested for it


def _create_base_class() -> Any:
    """Return a subclass of `BaseRecipe` with one group of settings per registered method."""
    method_names: Any = Literal[tuple(list_method_names())]
    fields: dict[str, Any] = {"method": (method_names, Field(DEFAULT_METHOD, description="The method to train."))}
    for method in list_methods():
        default = Field(method.settings_class(), description=method.description)
        fields[method.settings_key] = (method.settings_class, default)
    return create_model("MethodSettings", __base__=BaseRecipe, **fields)


_MethodSettings: Any = _create_base_class()


class Recipe(_MethodSettings):
    """All settings of a run: those of `BaseRecipe`, one group per method, and the LLM's two groups."""

    enrichment: EnrichmentSettings = Field(
        default=EnrichmentSettings(), description="Settings of the prompts that `kgc enrich` sends."
    )
    llm: LlmSettings = Field(default=LlmSettings(), description="Settings of requests to the LLM.")


def list_recipe_names() -> list[str]:
    """Return the sorted names of the recipes that the methods bundle."""
    return sorted(_find_bundled_recipes())


def read_overrides(recipe: PathLike | None, settings: Mapping[str, Any] | None, **options: Any) -> Overrides:
    """Return the user's settings by dotted name, and raise `SettingsError` if any is invalid.

    `recipe` is a YAML file, or several files or bundled names joined by `+`. Later sources take precedence: the
    recipes in order, then `settings`, then those `options` that are not None.
    """
    overrides: Overrides = {}
    if recipe is not None:
        location = os.fspath(recipe)
        for name in [location] if Path(location).is_file() else location.split("+"):
            overrides |= _read_recipe_file(name)
    options = {name: value for name, value in options.items() if value is not None}
    method_name = (overrides | dict(settings or {}) | options).get("method")
    overrides |= _expand_keys(settings or {}, method_name) | _expand_keys(options, method_name)
    resolve_recipe(overrides)  # validates
    return overrides


def resolve_recipe(overrides: Overrides, *, gpu: bool = False, english: bool = True) -> Recipe:
    """Return the recipe with `overrides` over the defaults for the hardware (`gpu`) and the language (`english`)."""
    defaults: Overrides = {}
    for method in list_methods():
        if gpu and method.gpu_recipe:
            defaults |= _read_recipe_file(method.gpu_recipe)
        defaults |= method.derive_defaults(overrides, has_gpu=gpu, is_english=english)
    tree: dict[str, Any] = {}
    for name, value in (defaults | overrides).items():
        *groups, leaf = name.split(".")
        branch = tree
        for group in groups:
            branch = branch.setdefault(group, {})
        branch[leaf] = value
    recipe: Recipe = Recipe.parse(tree)
    return recipe


def check_overrides_apply(overrides: Overrides, method_name: str) -> None:
    """Raise `SettingsError` if a name in `overrides` is in a group that the method `method_name` does not read."""
    method = get_method(method_name)
    for name in overrides:
        group = name.partition(".")[0]
        owner = next((other for other in list_methods() if other.settings_key == group), method)
        if owner is not method and group not in method.borrowed_settings_keys:
            raise SettingsError(f"{name.rpartition('.')[2]} is for --method {owner.name}. Leave out one or the other.")


def parse_assignments(assignments: list[str] | None) -> dict[str, Any]:
    """Return `KEY=VALUE` strings as a dictionary. The values stay strings until their setting's type parses them."""
    settings = {}
    for assignment in assignments or []:
        key, separator, value = (part.strip() for part in assignment.partition("="))
        if not separator:
            raise SettingsError(f"Write --set {assignment} as KEY=VALUE.")
        settings[key] = value
    return settings


def flatten_settings(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (`prefix` + dotted name, value) for each leaf of the nested mapping `tree`."""
    if prefix.count(".") > _MAX_NESTING_DEPTH:
        raise SettingsError(
            f"The setting {prefix.partition('.')[0]} nests too deeply, over {_MAX_NESTING_DEPTH} levels."
        )
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten_settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _find_bundled_recipes() -> dict[str, Path]:
    return {path.stem: path for method in list_methods() for path in method.list_recipe_files()}


def _read_recipe_file(name: str) -> Overrides:
    """Return the settings in the bundled recipe `name`, or else in the YAML file at that path."""
    path = _find_bundled_recipes().get(name, Path(name))
    if not path.is_file():
        raise SettingsError(
            f"There is no recipe {name}. Give a YAML file, or one of: {', '.join(list_recipe_names())}."
        )
    try:
        tree = yaml.safe_load(read_text(path)) or {}
    except RecursionError:
        raise SettingsError(f"{path} nests too deeply. Write settings as `name: value` lines.") from None
    except yaml.YAMLError as error:
        raise SettingsError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(tree, dict):
        raise SettingsError(f"{path} must hold settings as `name: value` lines.")
    try:
        return _expand_keys(tree, tree.get("method"))
    except SettingsError as error:
        raise SettingsError(f"{path}: {error}") from None


def _expand_keys(tree: Mapping[str, Any], method_name: object) -> Overrides:
    """Return the settings in `tree` by full dotted name.

    A key may be any suffix of a dotted name that is unique, first among the groups that the method reads and then
    among all. An unknown `method_name` counts as the default here, and fails when the recipe is validated.
    """
    method = get_method(str(method_name) if method_name in list_method_names() else DEFAULT_METHOD)
    preferred_groups = {method.settings_key, *method.borrowed_settings_keys}
    if method.uses_enrichment:
        preferred_groups.update(LLM_SETTINGS_KEYS)

    def is_preferred(name: str) -> bool:
        return name.partition(".")[0] in preferred_groups

    names = [name for name, _ in flatten_settings(Recipe().model_dump())]
    overrides = {}
    for key, value in flatten_settings(tree):
        matches = [key] if key in names else [name for name in names if name.endswith(f".{key}")]
        matches = list(filter(is_preferred, matches)) or matches
        if len(matches) > 1:
            raise SettingsError(f"The setting {key} is ambiguous. Write {' or '.join(matches)}.")
        if not matches:
            suggestions = _suggest_settings(key, sorted(names, key=is_preferred))
            raise SettingsError(f"There is no setting {key}. The nearest are: {', '.join(suggestions)}.")
        overrides[matches[0]] = None if value in ("null", "none") and _is_optional(matches[0]) else value
    return overrides


def _suggest_settings(key: str, names: list[str]) -> list[str]:
    """Return the `names` whose last component resembles that of `key`. Among equal components, the last name wins."""
    names_by_leaf = {name.rpartition(".")[2]: name for name in names}
    leaves = difflib.get_close_matches(key.rpartition(".")[2], names_by_leaf, cutoff=_MIN_SUGGESTION_SIMILARITY)
    return [names_by_leaf[leaf] for leaf in leaves]


def _is_optional(name: str) -> bool:
    annotation: Any = Recipe
    for component in name.split("."):
        annotation = annotation.model_fields[component].annotation
    return type(None) in get_args(annotation)
