"""Small graphs whose facts depend on their entities' properties in known ways."""

from dataclasses import replace
from datetime import date, timedelta

import numpy as np
import pyarrow as pa

from kgc_ray.io.property_values import attach_properties
from tests.helpers import QUICK_FUSED, split_rows

QUICK_SETTINGS = QUICK_FUSED | {"folds": 0, "without": "text,projection,embedding,words,wording,regression,constants"}
KM_PER_DEGREE = 111.2
TOWN_COUNT = 400


def make_property_table(rows):
    return pa.table([[str(row[index]) for row in rows] for index in range(3)], ["id", "property", "value"])


def add_properties(graph, rows):
    entities = attach_properties(graph.entities, make_property_table(rows))
    return replace(graph, train=replace(graph.train, entities=entities))


def make_towns():
    """Towns 10 km apart on the equator, across the antimeridian. A flight covers 200 to 500 km.

    A town trades with those of its own language, and is the model of one that was founded 20 to 30 years later.
    """
    random = np.random.default_rng(0)
    years = random.uniform(0, 200, TOWN_COUNT)
    facts, rows = set(), []
    for town in range(TOWN_COUNT):
        offsets = np.abs(np.arange(TOWN_COUNT) - town)
        for relation, is_answer in (
            ("flight", (offsets >= 20) & (offsets <= 50)),
            ("trades", (offsets % 7 == 0) & (offsets > 0)),
            ("model_of", np.abs(years - years[town] - 25) <= 5),
            ("random", offsets > 0),
        ):
            answers = random.permutation(np.flatnonzero(is_answer))[:4]
            facts |= {(f"t{town}", relation, f"t{answer}") for answer in answers}
        values = {
            "lat": 0,
            "lon": (town * 10 / KM_PER_DEGREE + 340) % 360 - 180,
            "language": f"L{town % 7}",
            "founded": date(1700, 1, 1) + timedelta(365 * years[town]),
            "noise": random.random(),
        }
        if town != 210:
            rows += [(f"t{town}", name, value) for name, value in values.items()]
    return add_properties(split_rows(facts, random), rows)
