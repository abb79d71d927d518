"""A scorer with fixed scores, for tests of evaluation and calibration."""

from kgc_ray.scorer import Scorer


class TableScorer(Scorer):
    """Looks scores up in a tensor [query entity, directed relation, answer], and gives no evidence."""

    batch_size = 7  # leaves a short last batch
    graph = bind_graph = save = load = None

    def __init__(self, graph, table):
        self.graph = graph.train
        self.table = table

    def _score_all(self, queries):
        return self.table[queries.entities, queries.relations].clone()

    def explain(self, query, candidates):
        return [[] for _ in candidates]
