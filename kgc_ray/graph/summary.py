"""The graph statistics and leakage counts that `kgc inspect` reports."""

from collections import Counter
from typing import Any

import numpy as np

from kgc_ray.graph.facts import NO_TIME, Facts, format_time
from kgc_ray.graph.graph import Graph, SplitGraph
from kgc_ray.graph.inverses import find_inverse_pairs
from kgc_ray.progress import replace_control_characters

_MAX_SAMPLE_FACTS = 5  # in a summary
_MAX_LOGIC_FACTS = 2_000_000  # of a graph whose logic is summarized; learning it takes longer than loading
_MAX_LISTED_FILES = 8  # whose columns are printed
_MAX_LISTED_NAMES = 12  # of columns or properties in one printed line
_MAX_NAME_CHARACTERS = 60  # of one name in a sample fact or a printed list


def summarize_graph(graph: SplitGraph) -> dict[str, Any]:
    """Return the statistics of `graph` and how it was read, with the keys of `kgc inspect --json`."""
    return compute_statistics(graph) | summarize_input(graph)


def summarize_input(graph: SplitGraph) -> dict[str, Any]:
    """Return the columns, sample facts, negative facts and properties that were read for `graph`."""
    return {
        "columns": graph.read_report.columns,
        "ignored_columns": graph.read_report.ignored_columns,
        "sample_facts": _format_sample_facts(graph.train),
        "negative_facts": len(graph.negative_facts),
        "unused_negatives": graph.read_report.unused_negatives,
        "properties": graph.entities.properties.summarize_values(),
    }


def format_input_summary(graph: SplitGraph) -> str:
    """Return `summarize_input` of `graph` as lines of text that are safe to print to a terminal."""
    summary = summarize_input(graph)
    lines = []
    files = list(summary["columns"] | summary["ignored_columns"])
    for file in files[:_MAX_LISTED_FILES]:
        lines.append(f"columns of {file}:")
        if columns := summary["columns"].get(file):
            lines.append(f"  read: {', '.join(f'{role}={_shorten_name(name)}' for role, name in columns.items())}")
        if ignored := summary["ignored_columns"].get(file):
            lines.append(f"  ignored: {_join_items(list(map(_shorten_name, ignored)))}")
    if len(files) > _MAX_LISTED_FILES:
        lines.append(f"`kgc inspect --json` lists the columns of {len(files) - _MAX_LISTED_FILES:,} more file(s).")
    lines += ["sample facts:", *(f"  {fact}" for fact in summary["sample_facts"])]
    if summary["negative_facts"] or summary["unused_negatives"]:
        lines.append(f"negative facts: {summary['negative_facts']:,}")
        lines += [f"  skipped: {count:,} {reason}" for reason, count in summary["unused_negatives"].items()]
    if properties := summary["properties"]:
        items = [f"{_shorten_name(name)} ({entry['kind']})" for name, entry in properties.items()]
        lines.append(f"properties: {_join_items(items)}")
    return replace_control_characters("\n".join(line.replace("\n", " ") for line in lines))


def _shorten_name(name: str) -> str:
    return name if len(name) <= _MAX_NAME_CHARACTERS else f"{name[: _MAX_NAME_CHARACTERS - 1]}…"


def _join_items(items: list[str]) -> str:
    omitted_count = len(items) - _MAX_LISTED_NAMES
    return ", ".join(items[:_MAX_LISTED_NAMES]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")


def _format_sample_facts(graph: Graph) -> list[str]:
    """Return a few facts of the most frequent relations, as `head [relation] tail` with names."""
    relations = np.argsort(-graph.relation_sizes, kind="stable")[:_MAX_SAMPLE_FACTS]
    relations = relations[graph.relation_sizes[relations] > 0]
    entity_names, relation_names = graph.entities.table["name"], graph.relations.table["name"]
    sentences = []
    for relation in relations:
        facts = graph.facts[graph.facts.relations == relation].sample(_MAX_SAMPLE_FACTS // len(relations))
        for head, _, tail, time in facts.table.tolist():
            names = (entity_names[head], relation_names[relation], entity_names[tail])
            sentence = "{} [{}] {}".format(*(_shorten_name(name.as_py()) for name in names))
            sentences.append(sentence if time == NO_TIME else f"{sentence} on {format_time(time)}")
    return sentences


def compute_statistics(graph: SplitGraph) -> dict[str, Any]:
    """Return the counts of the entities, facts, text and unused rows of `graph`, and the leakage between its splits."""
    entities = graph.entities
    times = graph.full_graph.facts.times[graph.full_graph.facts.times != NO_TIME]
    return {
        "entities": len(entities),
        "relations": len(graph.relations),
        "facts": {split: len(facts) for split, facts in graph.splits.items()},
        "times": {"first": format_time(times.min()), "last": format_time(times.max())} if len(times) else None,
        "split_by_date": graph.is_forecast,
        "types": len(entities.type_names),
        "text": {
            "with_description": sum(map(bool, entities.descriptions)),
            "sharing_a_name": sum(count for count in Counter(entities.names).values() if count > 1),
            "mean_description_words": round(float(np.mean([len(text.split()) for text in entities.descriptions])), 1),
        },
        "logic": _describe_logic(graph.full_graph),
        "duplicate_rows": graph.unused_rows.get("duplicates", 0),
        "unused_rows": graph.unused_rows,
        "entities_without_facts": int((graph.full_graph.degrees == 0).sum()),
        "leakage": {"valid": measure_leakage(graph, graph.valid), "test": measure_leakage(graph, graph.test)},
        "in_both_valid_and_test": count_common_facts(graph.valid, graph.test),
    }


def _describe_logic(graph: Graph) -> dict[str, str] | None:
    """Return the logical properties of each relation that has any, by its name, or by its id if the name is shared."""
    if len(graph.facts) > _MAX_LOGIC_FACTS:
        return None
    name_counts = Counter(graph.relations.names)
    return {
        entry.relation_name if name_counts[entry.relation_name] == 1 else entry.relation: entry.text
        for entry in graph.logic.describe()
    } or None


def count_common_facts(first: Facts, second: Facts) -> int:
    """Return the size of the intersection of `first` and `second`, neither of which may contain duplicates."""
    return len(first) + len(second) - len(Facts.concatenate([first, second]).deduplicate())


def count_known_facts(graph: Graph, facts: Facts, source: SplitGraph) -> int:
    """Return how many of `facts`, which use the indices of `source`, are in `graph`. Facts are matched by id."""
    entities = graph.entities.find_ids(source.entities.table["id"])
    relations = graph.relations.find_ids(source.relations.table["id"])
    table = np.stack([entities[facts.heads], relations[facts.relations], entities[facts.tails], facts.times], axis=1)
    return count_common_facts(graph.facts, Facts(table[(table >= 0).all(axis=1)]))


def measure_leakage(graph: SplitGraph, held_out: Facts) -> dict[str, int]:
    """Count the `held_out` facts that are in train, have an inverse there, or have an unseen entity or relation."""
    train = graph.train
    rows, inverse_rows = find_inverse_pairs(Facts.concatenate([train.facts, held_out]))
    lower_rows, upper_rows = np.minimum(rows, inverse_rows), np.maximum(rows, inverse_rows)
    crosses_splits = (lower_rows < len(train.facts)) & (upper_rows >= len(train.facts))
    return {
        "in_train": count_common_facts(train.facts, held_out),
        "mirrored_in_train": len(np.unique(upper_rows[crosses_splits])),
        "with_unseen_entity": int(((train.degrees[held_out.heads] == 0) | (train.degrees[held_out.tails] == 0)).sum()),
        "with_unseen_relation": int((~np.isin(held_out.relations, train.facts.relations)).sum()),
    }
