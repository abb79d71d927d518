"""What properties change for one relation. Run it on a model with them and on one with `--set without=properties`."""

import numpy as np

import kgc_ray
from kgc_ray.evaluation.ranks import compute_filtered_ranks
from kgc_ray.io.property_columns import PropertyColumns
from kgc_ray.signals.property_terms import Term, TermEvaluator

MAX_SPARSE_FACTS = 2  # training facts of the relation that a sparse entity has as a head
SUGGESTION_COUNT = 200
NEAR_KM = 100


def run_benchmark(model, relation):
    """Return the test MRR of `relation`, overall and for sparse entities, and the count of very short suggestions."""
    ranker = kgc_ray.load_model(model)
    graph = ranker.graph
    index = graph.relations.resolve(relation)
    queries, answers = graph.test[graph.test.relations == index].to_queries()
    reciprocal_ranks = 1 / compute_filtered_ranks(ranker.get_scorer("train"), queries, answers, graph.full_graph)
    is_sparse = graph.train.answer_counts[[2 * index + 1]].toarray()[0] <= MAX_SPARSE_FACTS
    masks = {
        "all": answers >= 0,
        "sparse_query_entity": is_sparse[queries.entities],
        "sparse_answer": is_sparse[answers],
    }
    result = {
        name: {"mrr": round(float(reciprocal_ranks[mask].mean()), 4), "queries": int(mask.sum())}
        for name, mask in masks.items()
    }

    columns = PropertyColumns(graph.entities)
    if location := next(iter(columns.locations), None):
        suggestions = ranker.discover(SUGGESTION_COUNT, relations=[relation])
        heads, tails = np.transpose([list(map(graph.entities.resolve, (fact.head, fact.tail))) for fact in suggestions])
        term = Term(kind="distance", query_column=location, answer_column=location)
        distances = TermEvaluator(graph.train, columns, 2 * index).measure_term(term, heads, tails[:, None])
        result[f"suggestions_under_{NEAR_KM}_km"] = int((distances < NEAR_KM).sum())
    return result
