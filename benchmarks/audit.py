"""Wrong facts and duplicate entities that are planted in a graph, and found by `kgc audit`."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from sklearn.metrics import roc_auc_score

import kgc_ray
from kgc_ray.graph.facts import Facts
from kgc_ray.graph.graph import Graph
from kgc_ray.graph.vocabulary import Vocabulary
from kgc_ray.inference.audit.duplicates import find_duplicates
from kgc_ray.inference.audit.wrong_facts import audit_facts
from kgc_ray.inference.formatting import format_named_facts

_PLANTED_FRACTION = 0.02  # of the facts, and of the entities
_MAX_DRAWS = 20  # of a replacement that gives a new fact
_TOP = 1_000  # duplicate pairs, as by default
# The audit reads only the text embeddings of a model, which do not depend on its training or its facts.
_QUICK_SETTINGS = {"effort": 0.05, "folds": 0}


def run_benchmark(graph, settings, model, seed):
    """Return the metrics of both audits. `model`, if given, is a model of `graph`, which is otherwise trained."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        if model:
            ranker = kgc_ray.load_model(model)
        else:
            ranker = kgc_ray.train(graph, Path(temporary_directory) / "model", settings=_QUICK_SETTINGS | settings)
    random = np.random.default_rng(seed)
    return {"facts": _measure_wrong_facts(ranker, random), "duplicates": _measure_duplicates(ranker, random)}


def plant_wrong_facts(graph, random, fraction=_PLANTED_FRACTION):
    """Return `graph` with the head or tail of some facts taken from another fact of the relation, and their mask."""
    originals = graph.facts.table
    table = originals.copy()
    used = set(map(tuple, originals[:, :3].tolist()))
    for row in random.choice(len(table), round(fraction * len(table)), replace=False):
        column = random.choice([0, 2])
        for entity in random.choice(originals[originals[:, 1] == originals[row, 1], column], _MAX_DRAWS):
            fact = originals[row].copy()
            fact[column] = entity
            if fact[0] != fact[2] and (triple := tuple(fact[:3].tolist())) not in used:
                used.add(triple)
                table[row] = fact
                break
    return Graph(graph.entities, graph.relations, Facts(table)), (table != originals).any(axis=1)


def plant_duplicates(graph, random):
    """Return `graph` with copies of some entities, and the pairs of ids.

    A copy has the types, about a third of the facts, no description or property, and one character less in its name.
    """
    entities = graph.entities
    originals = random.choice(np.flatnonzero(graph.degrees > 1), round(_PLANTED_FRACTION * len(entities)), False)
    copies = entities.table.take(originals).to_pylist()
    for copy in copies:
        index = random.integers(len(copy["name"]))
        copy.update(id=f"copy of {copy['id']}", name=copy["name"][:index] + copy["name"][index + 1 :], description="")
    vocabulary = Vocabulary(
        "entity",
        pa.concat_tables([entities.table, pa.Table.from_pylist(copies, entities.table.schema)]),
        entities.properties,
    )
    targets = np.arange(len(entities))
    targets[originals] = len(entities) + np.arange(len(originals))
    table = graph.facts.table.copy()
    ends = table[:, [0, 2]]
    table[:, [0, 2]] = np.where(random.random(ends.shape) < 1 / 3, targets[ends], ends)
    pairs = {frozenset((entities.ids[index], copy["id"])) for index, copy in zip(originals, copies, strict=True)}
    return replace(graph, entities=vocabulary, facts=Facts(table)), pairs


def _measure_wrong_facts(ranker, random):
    clean = ranker.graph.full_graph
    graph, is_wrong = plant_wrong_facts(clean, random)
    originals = {
        fact.key: original.key
        for fact, original in zip(
            *(format_named_facts(graph, facts[is_wrong]) for facts in (graph.facts, clean.facts)), strict=True
        )
    }
    start_time = time.perf_counter()
    results = audit_facts(graph, ranker.get_scorer("train"), len(is_wrong), None, graph.facts[:0], graph.facts[:0])
    seconds = time.perf_counter() - start_time
    labels = np.array([fact.key in originals for fact in results])
    probabilities = np.array([fact.error_probability for fact in results])
    leading = slice(len(originals))
    suggested = [fact for fact in results[leading] if fact.key in originals and fact.replacement]
    return {
        "planted": len(originals),
        "auc": round(roc_auc_score(labels, probabilities), 3),
        "precision_at_planted_count": round(labels[leading].mean(), 3),
        "mean_probability_there": round(probabilities[leading].mean(), 3),
        "replacements_there": len(suggested),
        "replacements_equal_to_original": sum(fact.replacement.key == originals[fact.key] for fact in suggested),
        "seconds_for_every_fact": round(seconds, 1),
    }


def _measure_duplicates(ranker, random):
    graph, planted = plant_duplicates(ranker.graph.full_graph, random)
    start_time = time.perf_counter()
    results = find_duplicates(graph, _TOP, None, [])
    seconds = time.perf_counter() - start_time
    labels = np.array([frozenset(pair.key) in planted for pair in results], bool)
    is_probable = np.array([pair.probability >= 0.5 for pair in results], bool)
    return {
        "planted": len(planted),
        "listed": int(labels.sum()),
        "probable": int((labels & is_probable).sum()),
        "other_probable_pairs": int((~labels & is_probable).sum()),
        "seconds": round(seconds, 1),
    }
