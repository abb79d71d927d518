"""`kgc tune`: search a method's settings on validation facts, and write the best recipe."""

import math
import os
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache
from typing import Any

from kgc_ray.distributed.session import open_ray_session
from kgc_ray.errors import ModelError, SettingsError
from kgc_ray.graph.graph import SplitGraph
from kgc_ray.io.load import load_graph
from kgc_ray.models.context import Overrides
from kgc_ray.models.registry import get_method
from kgc_ray.pipeline.locks import lock_output_directory
from kgc_ray.pipeline.output_guard import check_outside_models
from kgc_ray.pipeline.recipe import check_overrides_apply, read_overrides, resolve_recipe
from kgc_ray.pipeline.runs import resolve_persistent_directory
from kgc_ray.pipeline.targets import prepare_targets
from kgc_ray.pipeline.train import check_trainable, resolve_model_paths
from kgc_ray.pipeline.tune_directory import SearchDirectory
from kgc_ray.pipeline.tune_results import Trial, TuningResult
from kgc_ray.pipeline.tune_search import STAGE_FRACTIONS, SettingsSearch, TrialQueue
from kgc_ray.pipeline.tune_space import SearchSpace, normalize_overrides, parse_search_space, read_space_file
from kgc_ray.pipeline.tune_trial import TrialTrainer
from kgc_ray.progress import log, show_logs
from kgc_ray.storage import Directory, PathLike

_DEFAULT_TRIAL_COUNT = 20  # bounds a search that has neither `trials` nor `time_budget`


def tune(
    graph: Any,
    out: PathLike | Directory,
    *,
    trials: int | None = None,
    seeds: int = 1,
    time_budget: str | float | None = None,
    space: PathLike | Mapping[str, Any] | None = None,
    early_stopping: bool = True,
    method: str | None = None,
    recipe: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    target_relations: list[str] | None = None,
    enrichment: PathLike | None = None,
    seed: int | None = None,
    workers: int | None = None,
    address: str | None = None,
    force: bool = False,
) -> TuningResult:
    """Search for the settings with the highest validation MRR, on Ray Tune. Calling again resumes or extends a search.

    Args:
        graph: Anything that `load_graph` takes. No trial receives its test facts.
        out: The directory for `best.yaml`, `trials.csv` and the state of the search.
        trials: Total number of trials, the first of which has the defaults. Unset: 20, or no limit with `time_budget`.
        seeds: If above 1, the number of new seeds with which the top trial and the defaults are trained again.
        time_budget: Approximate duration of this call, in seconds or like `"90s"`, `"60m"` or `"2h"`.
        space: A mapping or a YAML file that gives each searched setting a list of values, or a range with `low`,
            `high` and optionally `log` or `step`. Unset: the method's own, without the settings that are given.
        early_stopping: Whether to train each trial briefly first, and stop it unless it is among the best third.
        method: The name of the method to tune.
        recipe: The recipe of every trial, as for `train`.
        settings: The settings of every trial, as for `train`.
        target_relations: The relations whose validation MRR is maximized, as for `train`.
        enrichment: A directory that `enrich` wrote.
        seed: Seed of the search and of its trials.
        workers: Number of trials that run at a time.
        address: Address of the Ray cluster to join. Unset: an embedded Ray.
        force: Whether to discard the search in `out` and start again.

    Returns:
        The best settings and every trial.
    """
    show_logs()
    budget_seconds = resolve_recipe({"time_budget": time_budget}).time_budget
    deadline = time.monotonic() + (budget_seconds or math.inf)
    for name, count in (("trials", trials), ("seeds", seeds), ("workers", workers)):
        if count is not None and not (isinstance(count, int) and count >= 1):
            raise SettingsError(f"{name} must be a whole number of at least 1; got {count!r}.")
    overrides = read_overrides(recipe, settings, method=method, seed=seed, target_relations=target_relations or None)
    base_recipe = resolve_recipe(overrides)
    tuned_method = get_method(base_recipe.method)
    check_overrides_apply(overrides, tuned_method.name)
    tuned_method.check_settings(base_recipe)
    overrides = normalize_overrides({"method": tuned_method.name} | resolve_model_paths(overrides))
    user_space = parse_search_space(
        read_space_file(space) if isinstance(space, str | os.PathLike) else space or {}, overrides
    )
    directory = resolve_persistent_directory(out)
    check_outside_models(directory)

    with lock_output_directory(directory), ExitStack() as exit_stack:
        split_graph, target_ids = prepare_targets(load_graph(graph), base_recipe.target_relations)
        check_trainable(split_graph)
        split_graph = split_graph.drop_test_split()
        if target_ids:
            overrides["target_relations"] = list(target_ids)
        search_space = user_space or _get_default_space(split_graph, overrides)
        enrichment_path = str(resolve_persistent_directory(enrichment)) if enrichment else None
        can_stop = early_stopping and tuned_method.scale_training(base_recipe, split_graph.train, 0.5, has_gpu=False)
        identity = overrides | {
            "data": split_graph.compute_fingerprint(),
            "properties": split_graph.entities.properties.compute_fingerprint(),
            "space": repr(sorted(search_space.items())),
            "seed": base_recipe.seed,
            "enrichment": enrichment_path,
            "early_stopping": bool(can_stop),
        }
        store = SearchDirectory(directory, overrides, identity, force=force)
        if not store.trials:
            fractions = list(STAGE_FRACTIONS) if can_stop else [1.0]
            store.trials.append(Trial(number=0, seed=base_recipe.seed, settings={}, fractions=fractions))
        trainer = TrialTrainer(split_graph, overrides, enrichment_path, store.work_directory)
        open_session = cache(lambda: exit_stack.enter_context(open_ray_session(address)))

        def run_queue(queue: TrialQueue) -> None:
            open_session()
            from kgc_ray.distributed.tune import run_search

            run_search(queue, trainer, workers)

        max_trials = trials or (None if budget_seconds else _DEFAULT_TRIAL_COUNT)
        repetition_count = 2 * seeds if seeds > 1 else 0
        _run_trials(store, search_space, max_trials, deadline, repetition_count / (workers or 2), run_queue)
        if seeds > 1:
            _repeat_with_seeds(store, seeds, run_queue)
        store.save()
        if all(trial.status != "unfinished" for trial in store.trials):
            store.work_directory.delete_tree()
        return store.build_result()


def _get_default_space(graph: SplitGraph, overrides: Overrides) -> SearchSpace:
    """Return the method's own space, without the settings in `overrides`."""
    entries = get_method(overrides["method"]).get_search_space(graph.train)
    space = {name: values for name, values in parse_search_space(entries, overrides).items() if name not in overrides}
    if not space:
        raise SettingsError(f"No setting of --method {overrides['method']} is left to search. Give --space.")
    return space


def _run_trials(
    store: SearchDirectory,
    space: SearchSpace,
    max_trials: int | None,
    deadline: float,
    reserved_trainings: float,
    run_queue: Callable[[TrialQueue], None],
) -> None:
    """Resume the unfinished trials and add new ones. Raises `ModelError` if trial 0 fails."""
    first = store.trials[0]
    if first.status == "failed":
        first.status, first.error = "unfinished", None
    pending = [trial for trial in store.trials if trial.status == "unfinished"]
    search = SettingsSearch(pending, store.save, store.trials, space, max_trials, deadline, reserved_trainings)
    if search.has_work:
        log.info(f"Searching {', '.join(space)}. {len(store.trials) - len(pending)} trial(s) are finished.")
        store.save()
        run_queue(search)
    if first.status != "complete":
        raise ModelError(f"Training with the starting settings failed: {first.error}")


def _repeat_with_seeds(store: SearchDirectory, seed_count: int, run_queue: Callable[[TrialQueue], None]) -> None:
    """Train the top trial and trial 0 with `seed_count` new seeds, since selection biases the search's MRR."""
    stored = {(trial.number, trial.seed): trial for trial in store.repetitions if trial.status == "complete"}
    originals = {trial.number: trial for trial in (store.trials[0], store.find_top_trial())}
    pending = [
        Trial(number=trial.number, seed=seed, settings=trial.settings, fractions=[1.0])
        for trial in originals.values()
        for seed in range(trial.seed + 1, trial.seed + 1 + seed_count)
        if (trial.number, seed) not in stored
    ]
    store.repetitions[:] = [*stored.values(), *pending]
    if pending:
        run_queue(TrialQueue(pending, store.save))
