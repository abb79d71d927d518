"""Answer recall: the fraction of held-out answers that remain in a query's context after each stage."""

import numpy as np

from kgc_ray.graph.facts import Facts
from kgc_ray.graph.time_expanded import count_hops_to_targets
from kgc_ray.models.cosign.examples import MaskedQueries
from kgc_ray.models.cosign.generator import GeneratorInputs
from kgc_ray.models.cosign.inputs import T5InputBuilder
from kgc_ray.models.cosign.paths import PathFinder


def compute_retrieval_recall(finder: PathFinder, valid: Facts) -> dict[str, float]:
    """Return the recall of the `valid` facts within `hops` ("neighbourhood") and among the paths' ends ("pruned")."""
    queries, answers = valid.to_queries()
    hops = finder.settings.hops
    distances = count_hops_to_targets(finder.pruner.index.time_expanded, queries.entities, queries.times, answers, hops)
    return {
        "neighbourhood": _compute_fraction(distances <= hops),
        "pruned": _compute_fraction(finder(MaskedQueries.from_queries(queries)).contains_answers(answers)),
    }


def compute_context_recall(
    input_builder: T5InputBuilder, inputs: GeneratorInputs, answers: np.ndarray
) -> dict[str, float]:
    """Return the recall of `answers` [queries] in the selected paths ("kept") and, by name, in any "passage"."""
    recall = {"kept": _compute_fraction(input_builder.select_paths(inputs.paths).contains_answers(answers))}
    if inputs.passages:
        names = (input_builder.graph.entities.names[answer].casefold() for answer in answers)
        texts = (input_builder.decode_tokens(inputs.passages[row]).casefold() for row in range(len(answers)))
        recall["passage"] = _compute_fraction(np.array([name in text for name, text in zip(names, texts, strict=True)]))
    return recall


def _compute_fraction(mask: np.ndarray) -> float:
    return round(float(mask.mean()), 4)
