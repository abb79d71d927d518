"""Relation prediction: the filtered rank of a held-out fact's relation, given its head and tail."""

import time

import numpy as np

import kgc_ray
from kgc_ray.inference.formatting import format_named_facts

_TOP = 10  # number of listed relations; a relation that is not listed has a reciprocal rank of 0
_BOOTSTRAP_COUNT = 2_000  # resamples for the confidence interval


def run_benchmark(model, split, facts):
    """Rank the relations of `facts` sampled facts of `split`, with only the training facts as context.

    The pair's other relations in any split are filtered out, and a tie takes its mean rank.
    """
    ranker = kgc_ray.load_model(model)
    graph = ranker.graph
    sample, all_facts = graph.splits[split].sample(facts), graph.full_graph.facts
    ranks, seconds = [], []
    for fact, (head, _, tail, day) in zip(format_named_facts(graph.train, sample), sample.table, strict=True):
        start_time = time.perf_counter()
        answers = ranker.predict_relations(fact.head, fact.tail, time=fact.time, top=_TOP, context="train").answers
        seconds.append(time.perf_counter() - start_time)
        is_same_pair = (all_facts.heads == head) & (all_facts.tails == tail) & (all_facts.times == day)
        true_ids = {graph.relations.ids[relation] for relation in all_facts.relations[is_same_pair]}
        rival_scores = np.array([answer.score for answer in answers if answer.id not in true_ids])
        score = next((answer.score for answer in answers if answer.id == fact.relation), None)
        ranks.append(np.inf if score is None else 1 + (rival_scores > score).sum() + (rival_scores == score).sum() / 2)
    reciprocal_ranks = 1 / np.array(ranks)
    resampled_means = np.random.default_rng(0).choice(reciprocal_ranks, (_BOOTSTRAP_COUNT, len(ranks))).mean(axis=1)
    return {
        "facts": len(ranks),
        "relations": len(graph.relations),
        "mrr": round(float(reciprocal_ranks.mean()), 4),
        "mrr_interval": np.quantile(resampled_means, [0.025, 0.975]).round(4).tolist(),
        "hits_at_1": round(float((reciprocal_ranks == 1).mean()), 4),
        "listed_fraction": round(float((reciprocal_ranks > 0).mean()), 4),
        "median_milliseconds": round(1_000 * float(np.median(seconds))),
    }
