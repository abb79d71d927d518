"""What refitting adds in use: a fused model learns its test facts, and ranks validation facts that it still lacks."""

import tempfile
import time
from dataclasses import replace

import numpy as np

import kgc_ray
from kgc_ray.evaluation.evaluator import compute_mean_and_margin
from kgc_ray.evaluation.ranks import compute_filtered_ranks
from kgc_ray.graph.facts import Facts
from kgc_ray.graph.graph import SplitGraph
from kgc_ray.models.fused.fit import refit_signals
from kgc_ray.models.fused.plan import Plan
from kgc_ray.pipeline.recipe import Recipe
from kgc_ray.signals.base import FitContext
from kgc_ray.stages import map_locally
from kgc_ray.storage import Directory


def run_benchmark(model, facts):
    """Return, for each kind of refit, its time, the MRR of `facts` validation facts, and the scale of scores."""
    ranker = kgc_ray.load_model(model)
    graph = ranker.graph
    trained = replace(ranker.get_scorer("train"), refitted=None)
    plan = Plan(**ranker.manifest.training)
    settings = Recipe.parse(ranker.manifest.settings).fusion.structure
    known = replace(graph.train, facts=Facts.concatenate([graph.train.facts, graph.test]).deduplicate())
    refit_graph = SplitGraph(known, graph.valid[:0], graph.test[:0])
    queries, answers = graph.valid.sample(facts).to_queries()
    result = {}
    reciprocal_ranks = {}
    for refit in ("none", "continued", "full"):
        start_time = time.perf_counter()
        scorer = trained
        if refit != "none":
            with tempfile.TemporaryDirectory() as path:
                context = FitContext(refit_graph, settings, 0, plan.effort, Directory(path), map_locally, scorer.models)
                scorer = refit_signals(context, plan.model_copy(update={"refit": refit}), scorer)
        seconds = time.perf_counter() - start_time
        scorer = scorer.bind_for_inference(known, known).bind_for_validation()
        reciprocal_ranks[refit], top_probability = _rank_answers(scorer, queries, answers, graph.full_graph)
        gains = (reciprocal_ranks[refit] - reciprocal_ranks["none"]).reshape(2, -1).mean(axis=0)
        result[refit] = {
            "seconds": round(seconds, 1),
            "mrr": round(float(reciprocal_ranks[refit].mean()), 4),
            "gain": "{:+.4f} ± {:.4f}".format(*compute_mean_and_margin(gains)),
            "top_probability": round(top_probability, 3),
        }
    return result


def _rank_answers(scorer, queries, answers, filter_graph):
    """Return the reciprocal ranks, and the mean softmax probability of each query's best unknown answer."""
    top_scores = []

    def record_top_scores(_, scores):
        top_scores.append(scores.masked_fill_(scores > 0, -np.inf).amax(dim=1).numpy())

    ranks = compute_filtered_ranks(scorer, queries, answers, filter_graph, record_top_scores)
    return 1 / ranks, float(np.exp(np.concatenate(top_scores)).mean())
