"""COSIGN's LLM prompts: the organizer's teacher, and the reranker of the untrained variant.

Cache keys hash the prompt text and the response schema, so changing either invalidates every cached response.
"""

from functools import cache
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, create_model

from kgc_ray.graph.facts import Queries, format_time
from kgc_ray.graph.graph import Graph
from kgc_ray.llm.schemas import StrictResponse, Text, append_description, collapse_whitespace, make_bounded_field
from kgc_ray.llm.stage import Prompts
from kgc_ray.models.cosign.contexts import PathBatch
from kgc_ray.models.cosign.inputs import PathEdges

_MAX_DESCRIPTION_CHARACTERS = 200  # of the query entity
_CHARACTERS_PER_TOKEN = 4  # converts a passage's token budget to the schema's maximum length

_TEACHER_TEMPLATE = """\
A knowledge graph lacks one end of a fact. Below are chains of known facts that start from its other end, \
and then the end that was missing.
Reply with a JSON object. "passage" is a sentence or two that joins the facts which matter into one line of \
reasoning toward that answer. Spell the answer's name exactly as it is given, and add no fact of your own.

{question}
Answer: {answer}"""

_RERANKING_TEMPLATE = """\
A knowledge graph lacks one end of a fact. Each numbered chain of known facts leads to a candidate for it.
Reply with a JSON object. "scores" gives each candidate, in order, a whole number from 0 (surely wrong) to 9 \
(surely right).

{question}{passage}"""


class _PathPrompts(Prompts):
    """One prompt for each of `queries`, which lists the query and its `paths`."""

    def __init__(self, graph: Graph, queries: Queries, paths: PathBatch) -> None:
        self._graph = graph
        self._queries = queries
        self._paths = paths

    def __len__(self) -> int:
        return len(self._queries)

    def _format_entity(self, entity: int) -> str:
        return collapse_whitespace(self._graph.entities.names[entity])

    def _format_fact(self, source: str, directed_relation: int, target: str, time: str) -> str:
        head, tail = (target, source) if directed_relation % 2 else (source, target)
        relation = collapse_whitespace(self._graph.relations.names[directed_relation // 2])
        return f"{head} | {relation} | {tail} ({time})" if time else f"{head} | {relation} | {tail}"

    def _format_question(self, index: int) -> str:
        """Return the query at `index` as an incomplete fact, followed by a numbered line for each of its paths."""
        query = self._queries[index : index + 1]
        paths = self._paths[index : index + 1]
        entity = query.entities[0]
        description = self._graph.entities.descriptions[entity]
        entity_text = append_description(self._format_entity(entity), description, _MAX_DESCRIPTION_CHARACTERS)
        incomplete_fact = self._format_fact(entity_text, query.relations[0], "?", format_time(query.times[0]))
        lines = [f"Incomplete fact: {incomplete_fact}"]
        edges = PathEdges.from_paths(query, paths, self._graph)
        facts = [
            self._format_fact(self._format_entity(source), relation, self._format_entity(target), time_gap)
            for source, relation, target, time_gap in zip(
                edges.sources, edges.relations, edges.targets, edges.time_gaps, strict=True
            )
        ]
        spans = zip(edges.fact_indices.starts, edges.fact_indices.lengths, strict=True)
        for path_index, (start, length) in enumerate(spans):
            if length:
                end_name = self._format_entity(paths.ends[0, path_index])
                lines.append(f"{path_index + 1}. To {end_name}: {'; '.join(facts[start : start + length])}")
        return "\n".join(lines)


class TeacherPrompts(_PathPrompts):
    """Requests a passage of about `passage_tokens` that leads from each query's paths to its entity in `answers`."""

    def __init__(
        self, graph: Graph, queries: Queries, paths: PathBatch, answers: np.ndarray, passage_tokens: int
    ) -> None:
        super().__init__(graph, queries, paths)
        self._answers = answers
        passage_field = make_bounded_field(passage_tokens * _CHARACTERS_PER_TOKEN)
        self.response_type = create_model("Passage", __base__=StrictResponse, passage=(Text, passage_field))

    def __getitem__(self, index: int) -> str:
        answer = self._format_entity(self._answers[index])
        return _TEACHER_TEMPLATE.format(question=self._format_question(index), answer=answer)

    def find_error(self, index: int, response: Any) -> str | None:
        """Return an error message unless the passage in `response` contains the name of the answer at `index`."""
        names_answer = _normalize_text(self._format_entity(self._answers[index])) in _normalize_text(response.passage)
        return None if names_answer else "the passage does not name the answer"


def _normalize_text(text: str) -> str:
    """Case-fold `text` and remove quotes and backslashes, which some servers' grammars exclude from bounded strings."""
    return text.casefold().translate(dict.fromkeys(map(ord, "\"'\\")))


class RerankingPrompts(_PathPrompts):
    """Requests a score from 0 to 9 for each path. `paths` must have no padding; an entry of `passages` may be ""."""

    def __init__(self, graph: Graph, queries: Queries, paths: PathBatch, passages: list[str]) -> None:
        super().__init__(graph, queries, paths)
        self._passages = passages
        self.response_type = _create_scores_model(paths.ends.shape[1])

    def __getitem__(self, index: int) -> str:
        passage = self._passages[index]
        return _RERANKING_TEMPLATE.format(
            question=self._format_question(index), passage=passage and f"\nIn short: {passage}"
        )


@cache
def _create_scores_model(score_count: int) -> type[BaseModel]:
    scores_type = list[Annotated[int, Field(ge=0, le=9)]]
    scores_field = Field(min_length=score_count, max_length=score_count)
    return create_model("Scores", __base__=StrictResponse, scores=(scores_type, scores_field))
