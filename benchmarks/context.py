"""The effect of COSIGN's context: generators trained for equal time, and the fallback order, on the same queries."""

import tempfile
from pathlib import Path

import kgc_ray
from kgc_ray.evaluation.evaluator import compute_mean_and_margin
from kgc_ray.evaluation.ranks import compute_filtered_ranks

# The benchmark ranks its own queries, so training does the minimum of evaluation and calibration.
_MINIMAL_EVALUATION = {"test_facts": 1, "calibration_queries": 10, "generator.validation_facts": 10}


def run_benchmark(graph, settings, contexts, facts, generator_time):
    """Train one model per comma-separated value of `contexts`, and return its metrics on `facts` test facts."""
    split_graph = kgc_ray.load_graph(graph)
    queries, answers = split_graph.test.sample(facts).to_queries()
    ranks = {}
    training_summaries = {}
    for context in contexts.split(","):
        run_settings = _MINIMAL_EVALUATION | {"context": context, "generator.time_budget": generator_time} | settings
        with tempfile.TemporaryDirectory() as temporary_directory:
            model_directory = Path(temporary_directory, "model")
            ranker = kgc_ray.train(split_graph, model_directory, method="cosign", settings=run_settings)
        scorer = ranker.get_scorer("train")
        training = ranker.manifest.training
        ranks[context] = compute_filtered_ranks(scorer, queries, answers, split_graph.full_graph)
        training_summaries[context] = {
            "examples": training["examples"],
            "seconds": training["generator"]["seconds"],
            "recall": training.get("recall"),
        }
        print(f"With context={context}, MRR is {(1 / ranks[context]).mean():.4f}.", flush=True)
        if context != "none" and "fallback" not in ranks:
            fallback = scorer.signals["fallback"]
            ranks["fallback"] = compute_filtered_ranks(fallback, queries, answers, split_graph.full_graph)

    result = {"queries": len(queries)}
    for name, model_ranks in ranks.items():
        metrics = _compute_metrics(model_ranks) | training_summaries.get(name, {})
        if name != "fallback" and "fallback" in ranks:
            metrics["mrr_over_fallback"] = _format_gain(1 / model_ranks - 1 / ranks["fallback"])
            metrics["hits_at_1_over_fallback"] = _format_gain((model_ranks <= 1) * 1.0 - (ranks["fallback"] <= 1))
        result[name] = metrics
    return result


def _compute_metrics(ranks):
    """`ranks` is [2 * facts]: the tail queries, then the head queries."""
    values_by_metric = {
        "mrr": 1 / ranks,
        "hits_at_1": ranks <= 1,
        "hits_at_10": ranks <= 10,
        "tail_hits_at_10": ranks[: len(ranks) // 2] <= 10,
    }
    return {name: round(float(values.mean()), 4) for name, values in values_by_metric.items()}


def _format_gain(differences):
    """Format the mean difference with its 95% margin. A fact's two queries count as one sample."""
    return "{:+.4f} ± {:.4f}".format(*compute_mean_and_margin(differences.reshape(2, -1).mean(axis=0)))
