"""The validation facts that the logic of the training facts would exclude or mark as implied."""

import time

import numpy as np

import kgc_ray


def run_benchmark(graph, missing_percent):
    """Learn the logic of `graph` without `missing_percent` of its training facts, and apply it to validation facts."""
    split_graph = kgc_ray.load_graph(graph)
    train, valid = split_graph.train, split_graph.valid
    logic = train.select_facts(100 * np.random.default_rng(0).random(len(train.facts)) >= missing_percent).logic
    start_time = time.perf_counter()
    descriptions = logic.describe()
    return {
        "seconds": round(time.perf_counter() - start_time, 2),
        "validation_facts": len(valid),
        "closing_a_cycle": int(logic.find_cycles(valid).sum()),
        "violating_a_type": int(logic.find_type_violations(valid).sum()),
        "implied": int(logic.find_implied(valid).sum()),
        "relations": {description.relation: description.text for description in descriptions},
    }
