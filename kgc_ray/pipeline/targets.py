"""Target relations: resolving their names, and holding out their facts for validation and test."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kgc_ray.errors import InputError, QueryError, SettingsError
from kgc_ray.graph.facts import Facts
from kgc_ray.graph.graph import SplitGraph
from kgc_ray.graph.splits import HELD_OUT_FRACTION, split_facts
from kgc_ray.progress import log

_PREFERRED_HELD_OUT_COUNT = 1_000  # facts in a split; a smaller one takes a larger fraction of the target facts
_MAX_HELD_OUT_FRACTIONS = {"test": 0.2, "valid": 0.1}  # upper bounds of that fraction


def prepare_targets(
    graph: SplitGraph, names: Sequence[str], original: SplitGraph | None = None, former_ids: Sequence[str] = ()
) -> tuple[SplitGraph, list[str]]:
    """Return `graph` with facts of the relations `names` held out, and those relations' ids.

    A random split that was generated for other targets, or for none, is replaced. Any other split is kept, and target
    facts are added to it only where it has none. `original` is `graph` before its updates, and `former_ids` are the
    targets of the model that it comes from.
    """
    try:
        indices, former_indices = (sorted(set(map(graph.relations.resolve, items))) for items in (names, former_ids))
    except QueryError as error:
        raise SettingsError(f"--target-relation: {error}") from None
    if indices != former_indices and _has_generated_split(original or graph, former_ids):
        graph = _generate_split(graph, indices)
    elif indices and not graph.is_forecast:
        graph = _hold_out_targets(graph, indices, ["test", "valid"] if len(graph.test) else ["valid"])
    if not indices:
        return graph, []
    ids = [graph.relations.ids[index] for index in indices]
    counts = {split: int(np.isin(facts.relations, indices).sum()) for split, facts in graph.splits.items()}
    summary = f"{', '.join(ids)}: {', '.join(f'{count:,} {split}' for split, count in counts.items())} facts"
    if not counts["valid"]:
        raise InputError(
            f"There is no validation fact for --target-relation {summary}. Add facts of it, or choose another relation."
        )
    log.info(f"Target relations {summary}.")
    return graph, ids


def _generate_split(graph: SplitGraph, relations: list[int]) -> SplitGraph:
    """Return all facts of `graph` split at random: for the targets `relations`, or else as by `load_graph`."""
    merged = replace(graph, train=graph.full_graph, valid=graph.valid[:0], test=graph.test[:0])
    if relations:
        return _hold_out_targets(merged, relations, ["test", "valid"])
    train, valid, test = split_facts(merged.train.facts, 2)
    return replace(graph, train=replace(graph.train, facts=train), valid=valid, test=test)


def _has_generated_split(graph: SplitGraph, target_ids: Sequence[str]) -> bool:
    """Return whether the splits are those of `_generate_split`, which is deterministic, and so not the user's."""
    generated = _generate_split(graph, sorted(map(graph.relations.resolve, target_ids)))
    return all(np.array_equal(generated.splits[name].table, facts.table) for name, facts in graph.splits.items())


def _hold_out_targets(graph: SplitGraph, relations: list[int], split_names: list[str]) -> SplitGraph:
    """Move training facts to each of the splits `split_names`, for those `relations` of which it has no fact."""
    splits = graph.splits
    for name in split_names:
        missing = np.setdiff1d(relations, splits[name].relations).tolist()
        if available_count := int(np.isin(splits["train"].relations, missing).sum()):
            fact_count = int(graph.train.relation_sizes[missing].sum())
            count = np.clip(
                _PREFERRED_HELD_OUT_COUNT, HELD_OUT_FRACTION * fact_count, _MAX_HELD_OUT_FRACTIONS[name] * fact_count
            )
            splits["train"], held_out = split_facts(splits["train"], 1, count / available_count, relations=missing)
            splits[name] = Facts.concatenate([splits[name], held_out]).deduplicate()
    return replace(graph, train=replace(graph.train, facts=splits["train"]), valid=splits["valid"], test=splits["test"])
