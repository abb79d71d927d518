"""A missing reverse is improbable at distances where one-way facts are common."""

from scipy.special import expit

from kgc_ray.calibration.missing_reverses import estimate_missing_reverses
from tests.helpers import make_graph
from tests.property_graphs import add_properties


def test_exceptions_that_concentrate_on_short_distances_are_improbable():
    pairs = [(town, town + offset) for town in range(200) for offset in range(20, 30)]
    facts = pairs + [(tail, head) for head, tail in pairs if (head + 7 * tail) % 101]
    facts += [(town, town + 1) for town in range(0, 200, 4)]
    rows = [(f"t{town}", name, value) for town in range(229) for name, value in (("lat", 0), ("lon", town / 10))]
    graph = add_properties(make_graph([(f"t{head}", "flight", f"t{tail}") for head, tail in facts]), rows).full_graph

    reverses = estimate_missing_reverses(graph, 0.01)
    towns = graph.entities.ids
    is_short = [int(towns[head][1:]) - int(towns[tail][1:]) == 1 for head, _, tail, _ in reverses.graph.facts.table]
    probabilities = expit(reverses.logits)
    assert probabilities[is_short].max() < 0.05
    assert probabilities[[not value for value in is_short]].min() > 0.5
