"""The `priors` signal: answer frequencies, type compatibility and degrees."""

from functools import cached_property

import numpy as np

from kgc_ray.graph.facts import Queries
from kgc_ray.signals.base import Arrays, Signal, SignalOutput, compute_soft_log, gather_candidates


class PriorSignal(Signal):
    """Statistics of the relation, the candidate and the query entity that need no path between the two entities."""

    name = "priors"

    def score_queries(self, queries: Queries) -> SignalOutput:
        graph = self.graph
        entities = queries.entities
        relations, relation_rows = np.unique(queries.relations, return_inverse=True)
        relation_arrays = self._get_relation_arrays(relations)
        answer_counts = relation_arrays["answer_counts"]
        query_counts = relation_arrays["query_counts"]
        compatibility = relation_arrays["compatibility"].swapaxes(0, 1)  # [mean, max, geometric mean]
        is_query_entity = (entities[:, None] == np.arange(len(graph.entities))).astype(np.float32)
        self_loop_fractions = graph.self_loop_fractions[queries.relations // 2, None]

        def compute_features(candidates: np.ndarray) -> Arrays:
            query_compatibility = np.empty((3, len(queries), 1), np.float32)
            for relation_row, relation in enumerate(relations):
                is_selected = relation_rows == relation_row
                query_compatibility[:, is_selected, 0] = graph.entity_cooccurrence.score_compatibility(
                    relation, entities[is_selected]
                )
            candidate_index = (relation_rows[:, None], candidates)
            is_known = entities[:, None] >= 0
            known_answer_counts = query_counts[relation_rows, entities, None] * is_known
            inverse_answer_counts = answer_counts[relation_rows, entities, None] * is_known
            candidate_statistics = self._entity_statistics[1:, candidates]
            query_statistics = self._entity_statistics[:, entities, None] * is_known
            relation_statistics = graph.relation_statistics[queries.relations].T[..., None]
            inverse_statistics = graph.relation_statistics[queries.relations ^ 1].T[..., None]
            return {
                "compatibility_mean": compatibility[0][candidate_index],
                "compatibility_max": compatibility[1][candidate_index],
                "is_never_answer": answer_counts[candidate_index] == 0,
                "log_query_count": np.log1p(query_counts[candidate_index]),
                "log_relation_count": candidate_statistics[0],
                "has_no_facts": candidate_statistics[1],
                "has_self_loop": candidate_statistics[2],
                "is_query_entity_with_self_loop": gather_candidates(is_query_entity, candidates) * query_statistics[3],
                "query_compatibility_mean": query_compatibility[0],
                "query_compatibility_max": query_compatibility[1],
                "query_compatibility_geometric_mean": query_compatibility[2],
                "query_log_degree": query_statistics[0],
                "query_log_relation_count": query_statistics[1],
                "query_has_no_facts": query_statistics[2],
                "query_has_self_loop": query_statistics[3],
                "query_has_no_answers": known_answer_counts == 0,
                "query_log_answer_count": np.log1p(known_answer_counts),
                "query_log_inverse_answer_count": np.log1p(inverse_answer_counts),
                "relation_log_size": relation_statistics[0],
                "relation_log_fan_out": relation_statistics[1],
                "relation_single_answer_fraction": relation_statistics[2],
                "inverse_log_fan_out": inverse_statistics[1],
                "inverse_single_answer_fraction": inverse_statistics[2],
                "relation_self_loop_fraction": self_loop_fractions,
                "is_head_query": queries.relations[:, None] % 2,
            }

        dense_scores = {
            "log_answer_count": compute_soft_log(answer_counts, 1.0)[relation_rows],
            "compatibility_geometric_mean": compatibility[2, relation_rows],
            "log_degree": self._entity_statistics[:1],
            "is_query_entity": is_query_entity,
            "self_loop_prior": is_query_entity * compute_soft_log(self_loop_fractions, 1e-3),
        }
        return SignalOutput(dense_scores, compute_features)

    def _compute_relation_arrays(self, relation: int) -> Arrays:
        """For each entity: its facts as an answer and as a query entity of `relation`, and its type compatibility."""
        answer_counts, query_counts = self.graph.answer_counts[[relation, relation ^ 1]].toarray()
        compatibility = self.graph.entity_cooccurrence.score_compatibility(relation ^ 1, np.arange(len(answer_counts)))
        return {"answer_counts": answer_counts, "query_counts": query_counts, "compatibility": compatibility}

    @cached_property
    def _entity_statistics(self) -> np.ndarray:
        """[4, entities]: log degree, log count of distinct directed relations, has no facts, has a self-loop."""
        graph = self.graph
        facts = graph.facts
        self_loop_counts = np.bincount(facts.heads[facts.heads == facts.tails], minlength=len(graph.entities))
        statistics = [
            np.log1p(graph.degrees),
            np.log1p(np.diff(graph.relation_adjacency.group_offsets)),
            graph.degrees == 0,
            self_loop_counts > 0,
        ]
        return np.stack(statistics, dtype=np.float32)
