"""Filtered ranking of test facts with one ComplEx embedding, against PyKEEN's evaluator on the same weights."""

import tempfile
import time
from dataclasses import replace

import torch
from pykeen.evaluation import RankBasedEvaluator
from pykeen.models import ComplEx
from pykeen.triples import CoreTriplesFactory

import kgc_ray
from kgc_ray.evaluation.evaluator import evaluate_scorer
from kgc_ray.signals.base import FitContext
from kgc_ray.signals.embedding import EmbeddingSignal
from kgc_ray.signals.settings import StructureSettings
from kgc_ray.stages import map_locally
from kgc_ray.storage import Directory
from kgc_ray.training.hardware import get_default_device

_EFFORT = 0.05  # keeps training short: ranking speed does not depend on accuracy


def run_benchmark(graph, settings, facts, rounds):
    """Rank `facts` test facts `rounds` times with each evaluator, and return their speeds and MRRs."""
    split_graph = kgc_ray.load_graph(graph)
    signal = _fit_embedding(split_graph, settings)
    pykeen_model = _convert_to_pykeen(signal, split_graph)

    def evaluate_ours():
        uncached_graph = replace(split_graph, train=replace(split_graph.train))  # rebuilds the filter, as PyKEEN does
        return evaluate_scorer(signal.bind_graph(uncached_graph.train), uncached_graph, sample=facts).mrr

    evaluators = {
        "ours": evaluate_ours,
        "pykeen": lambda: compute_pykeen_mrr(pykeen_model, split_graph, split_graph.test.sample(facts)),
    }
    seconds = dict.fromkeys(evaluators, 0.0)
    mrr = {}
    for _ in range(rounds):
        for name, evaluate in evaluators.items():
            start_time = time.perf_counter()
            mrr[name] = round(evaluate(), 4)
            seconds[name] += time.perf_counter() - start_time
    query_count = 2 * rounds * min(facts, len(split_graph.test))
    return {
        "ratio": round(seconds["pykeen"] / seconds["ours"], 1),
        "mrr": mrr,
        "queries_per_second": {name: round(query_count / elapsed) for name, elapsed in seconds.items()},
    }


def make_triples_factory(split_graph):
    """Return the training facts, with inverse triples, in PyKEEN's form."""
    sizes = {"num_entities": len(split_graph.entities), "num_relations": len(split_graph.relations)}
    return CoreTriplesFactory.create(_to_triple_tensor(split_graph.train.facts), **sizes, create_inverse_triples=True)


def compute_pykeen_mrr(model, split_graph, facts):
    """Return the filtered MRR of a PyKEEN `model` on `facts`, in both directions."""
    results = RankBasedEvaluator().evaluate(
        model,
        _to_triple_tensor(facts),
        additional_filter_triples=[_to_triple_tensor(split_graph.full_graph.facts)],
        batch_size=256,
        use_tqdm=False,
    )
    return results.get_metric("both.realistic.mrr")


def _fit_embedding(split_graph, settings):
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Directory(temporary_directory)
        context = FitContext(split_graph, StructureSettings.parse(settings), 0, _EFFORT, directory, map_locally, {})
        return EmbeddingSignal(split_graph.train, split_graph.train, EmbeddingSignal.fit(context))


def _convert_to_pykeen(signal, split_graph):
    relation_embeddings = signal.parameters["relations"]
    model = ComplEx(triples_factory=make_triples_factory(split_graph), embedding_dim=relation_embeddings.shape[1] // 2)
    for (representation,), embeddings in (
        (model.entity_representations, signal.get_entity_embeddings()),
        (model.relation_representations, relation_embeddings),
    ):
        # We store all real parts and then all imaginary parts; PyKEEN interleaves them.
        interleaved = torch.stack(torch.from_numpy(embeddings).chunk(2, dim=1), dim=2).flatten(1)
        next(representation.parameters()).data = interleaved
    return model.to(get_default_device())


def _to_triple_tensor(facts):
    return torch.from_numpy(facts.table[:, :3]).long()
