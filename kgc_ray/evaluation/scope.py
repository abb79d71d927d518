"""The part of a split that an evaluation ranks, and the candidates among which it ranks each answer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from kgc_ray.graph.facts import Facts, Queries
from kgc_ray.graph.graph import Graph
from kgc_ray.graph.splits import select_target_facts


@dataclass(frozen=True)
class EvaluationScope:
    """A restriction to some relations and entity types. The default restricts nothing."""

    relations: dict[str, int] = field(default_factory=dict)  # index by id; empty for all relations
    types: tuple[str, ...] = ()  # as the user gave them
    type_mask: np.ndarray | None = None  # [entities]: those with one of `types`; only they are answers and candidates
    range_masks: dict[int, np.ndarray] = field(default_factory=dict)  # candidates [entities], by directed relation

    @classmethod
    def from_names(
        cls,
        graph: Graph,
        relations: Sequence[str] | None = None,
        types: Sequence[str] | None = None,
        target_relations: Sequence[str] = (),
    ) -> Self:
        """Return the scope of `relations`, or else of `target_relations`, in the training graph `graph`.

        Without `types`, a target relation is ranked among the entities of the types that its training answers have.
        Raises `QueryError` if a relation or a type is unknown.
        """
        target_indices = [index for index, id_ in enumerate(graph.relations.ids) if id_ in target_relations]
        indices = np.flatnonzero(graph.relations.build_mask(relations)).tolist() if relations else target_indices
        selected = {graph.relations.ids[index]: index for index in indices}
        if types:
            names = (types,) if isinstance(types, str) else tuple(types)
            return cls(selected, names, graph.entities.build_mask(types=names))
        directed_relations = [2 * index + end for index in target_indices if index in indices for end in (0, 1)]
        masks = {relation: _build_range_mask(graph, relation) for relation in directed_relations}
        return cls(selected, range_masks={relation: mask for relation, mask in masks.items() if not mask.all()})

    def select_facts(self, facts: Facts) -> Facts:
        """Return the `facts` that have a selected relation, and a head or a tail of a selected type."""
        facts = select_target_facts(facts, list(self.relations.values()))
        return facts if self.type_mask is None else facts[self.type_mask[facts.heads] | self.type_mask[facts.tails]]

    def mask_excluded(self, queries: Queries, entity_count: int) -> np.ndarray | None:
        """Return a boolean [queries or 1, entities] of the entities that are not candidates, or None if all are."""
        if not self.range_masks:
            return None if self.type_mask is None else ~self.type_mask[None]
        is_excluded = np.zeros((len(queries), entity_count), bool)
        for relation, mask in self.range_masks.items():
            is_excluded[queries.relations == relation] = ~mask
        return is_excluded

    def describe_candidates(self, graph: Graph) -> str:
        """Return the subject of a sentence that says which entities are ranked."""
        if self.type_mask is not None:
            return f"The {self.type_mask.sum():,} entities of type {' or '.join(self.types)}"
        if not self.range_masks:
            return f"All {len(graph.entities):,} entities"
        counts = (
            f"{mask.sum():,} {'heads' if relation % 2 else 'tails'} of {graph.relations.ids[relation // 2]}"
            for relation, mask in self.range_masks.items()
        )
        return f"The entities of each relation's types ({', '.join(counts)})"


def _build_range_mask(graph: Graph, relation: int) -> np.ndarray:
    """Return [entities]: whether each shares a type, or the lack of any, with an answer of the directed `relation`."""
    types = graph.entities.types
    answers = graph.answer_counts[[relation]].indices
    if not len(answers):
        return np.ones(len(graph.entities), bool)
    has_answer_type = types.sum_rows(np.isin(types.values, types.take(answers).values)) > 0
    return np.asarray(has_answer_type | ((types.lengths == 0) & (types.lengths[answers] == 0).any()))
