"""The token sequences that COSIGN's T5 models read and generate: entity labels, queries and paths."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from kgc_ray.errors import SettingsError
from kgc_ray.graph.facts import FIRST_STEP_TIME, NEW_ENTITY, NO_TIME, Queries, format_time
from kgc_ray.graph.graph import Graph
from kgc_ray.graph.ragged import Ragged
from kgc_ray.models.cosign.contexts import PADDING_INDEX, PathBatch
from kgc_ray.models.cosign.settings import CosignSettings
from kgc_ray.nn.tokenizer import Tokenizer

_RELATION_TOKENS = 24  # the token budget of a relation name
_MAX_RELATION_NAME_TOKENS = 8 * _RELATION_TOKENS  # tokens of a name that are read before its start is dropped
_SHORT_TEXT_TOKENS = 12  # the token budget of a separator, a date or a time gap


def format_time_gap(fact_time: int, query_time: int) -> str:
    """Return `fact_time` relative to `query_time`, such as "3 days earlier", or its date if either has no time."""
    if NO_TIME in (fact_time, query_time):
        return format_time(fact_time)
    unit = "step" if fact_time >= FIRST_STEP_TIME else "day"
    if fact_time == query_time:
        return f"same {unit}"
    return f"{abs(fact_time - query_time)} {unit}s {'later' if fact_time > query_time else 'earlier'}"


@dataclass(frozen=True, eq=False)
class PathEdges:
    """The edges of all paths in a batch, concatenated, each directed away from the query entity."""

    fact_indices: Ragged  # a row for each of the [queries × paths]; empty at padding
    sources: np.ndarray  # [edges]
    relations: np.ndarray  # [edges]: directed relations
    targets: np.ndarray  # [edges]
    time_gaps: list[str]  # [edges]: from `format_time_gap`

    @classmethod
    def from_paths(cls, queries: Queries, paths: PathBatch, graph: Graph) -> Self:
        """Return the edges of `paths`, which start at the entities of `queries` and index the facts of `graph`."""
        is_edge = paths.facts != PADDING_INDEX
        entities = paths.trace_entities(queries.entities, graph.facts)
        facts = graph.facts[paths.facts[is_edge]]
        sources = entities[..., :-1][is_edge]
        time_pairs = zip(facts.times.tolist(), queries.times[is_edge.nonzero()[0]].tolist(), strict=True)
        return cls(
            fact_indices=Ragged(paths.facts[is_edge], is_edge.sum(axis=2).ravel()),
            sources=sources,
            relations=2 * facts.relations + (facts.heads != sources),
            targets=entities[..., 1:][is_edge],
            time_gaps=[format_time_gap(*pair) for pair in time_pairs],
        )


@dataclass(frozen=True, eq=False)
class T5InputBuilder:
    """Tokenizes the entities, queries and paths of `graph`.

    A query is "name | relation <mask> date | description", and an edge is "relation : target time gap".
    """

    graph: Graph
    training_graph: Graph  # its degrees order the entities whose names have the same tokens
    tokenizer: Tokenizer
    settings: CosignSettings

    @property
    def mask_id(self) -> int:
        """The sentinel token that marks the missing entity in a query, and that precedes a label."""
        return self._get_token_id("<extra_id_0>")

    @property
    def end_id(self) -> int:
        """The sentinel token that ends a label, as it ends the first masked span in T5's pretraining."""
        return self._get_token_id("<extra_id_1>")

    def tokenize_texts(self, texts: Sequence[str], budget: int) -> Ragged:
        """Return the first `budget` tokens of each of `texts`. Any special token among them becomes <unk>."""
        tokens = self.tokenizer(texts, budget)
        is_special = np.isin(tokens.values, self._special_ids)
        return Ragged(np.where(is_special, np.int32(self._get_token_id("<unk>")), tokens.values), tokens.lengths)

    def decode_tokens(self, tokens: np.ndarray) -> str:
        """Return the text of one sequence of token ids."""
        return str(self.tokenizer.backend.decode(tokens.tolist()))

    @cached_property
    def name_tokens(self) -> Ragged:
        """A distinct row of tokens for each entity. Duplicates get "(2)", "(3)" and so on, by descending degree."""
        names = self.tokenize_texts(self.graph.entities.names, self.settings.name_tokens)
        training_indices = self.training_graph.entities.find_ids(self.graph.entities.table["id"])
        degrees = np.where(training_indices >= 0, self.training_graph.degrees[training_indices], 0)
        order = np.argsort(-degrees, kind="stable").tolist()
        while True:  # a name with a suffix may equal another entity's name
            name_counts: Counter[bytes] = Counter()
            suffixes = [""] * len(names)
            token_bytes = names.values.tobytes()
            byte_offsets = [*(names.values.itemsize * names.starts).tolist(), len(token_bytes)]
            for entity in order:
                key = token_bytes[byte_offsets[entity] : byte_offsets[entity + 1]]
                name_counts[key] += 1
                suffixes[entity] = f"({name_counts[key]})" if name_counts[key] > 1 else ""
            if len(name_counts) == len(names):
                return names
            names = Ragged.join([names, self._tokenize_short_texts(suffixes)])

    @cached_property
    def labels(self) -> Ragged:
        """The generator's target for each entity: its `name_tokens` and `end_id`."""
        return Ragged.join([self.name_tokens, _repeat_token(self.end_id, len(self.name_tokens))])

    def build_collector_inputs(self, queries: Queries, paths: PathBatch) -> Ragged:
        """Return "query fact: source edge" for each path that is not padding, where the edge is the path's last.

        The query has no description, and the source is omitted if it is the query entity.
        """
        edges = PathEdges.from_paths(queries, paths, self.graph)
        query_rows = paths.has_path.nonzero()[0]
        path_lengths = edges.fact_indices.lengths
        last_edges = (edges.fact_indices.starts + path_lengths - 1)[path_lengths > 0]
        sources = edges.sources[last_edges]
        source_tokens = self.name_tokens.take(sources)
        segments = [
            self._tokenize_queries(queries, 0).take(query_rows),
            self._repeat_text("fact:", len(query_rows)),
            source_tokens.truncate(source_tokens.lengths * (sources != queries.entities[query_rows])),
            self._tokenize_edges(edges).take(last_edges),
        ]
        return self._truncate_with_eos(Ragged.join(segments), self.settings.collector.input_tokens)

    def select_paths(self, paths: PathBatch) -> PathBatch:
        """Return a copy of the first `kept_paths`. Except for the best, one below `least_chance` becomes padding."""
        selected = paths[:, np.arange(min(self.settings.kept_paths, paths.ends.shape[1]))]
        min_probability = self.settings.least_chance
        is_unlikely = selected.odds * np.exp(selected.margins) < min_probability / (1 - min_probability)
        is_unlikely[:, 0] = False
        selected.ends[is_unlikely] = selected.facts[is_unlikely] = PADDING_INDEX
        return selected

    def tokenize_paths(self, queries: Queries, paths: PathBatch) -> Ragged:
        """Return a row for each query, with the edges of its selected paths: "," follows an edge and ";" a path."""
        paths = self.select_paths(paths)
        edges = PathEdges.from_paths(queries, paths, self.graph)
        fact_indices = edges.fact_indices
        is_last_edge = fact_indices.positions == fact_indices.lengths[fact_indices.row_indices] - 1
        separators = self._tokenize_short_texts(np.where(is_last_edge, ";", ",").tolist())
        edge_tokens = Ragged.join([self._tokenize_edges(edges), separators])
        edges_by_query = Ragged(np.arange(len(edge_tokens)), (paths.facts != PADDING_INDEX).sum(axis=(1, 2)))
        return edges_by_query.expand_values(edge_tokens)

    def build_inputs(self, queries: Queries, evidence: Ragged, budget: int) -> Ragged:
        """Return "query context: evidence" within `budget` tokens. `evidence` is each query's paths or passage."""
        query_tokens = self._tokenize_queries(queries, self.settings.description_tokens)
        tokens = Ragged.join([query_tokens, self._repeat_text("context:", len(queries)), evidence])
        return self._truncate_with_eos(tokens, budget)

    def _get_token_id(self, token: str) -> int:
        if (token_id := self.tokenizer.backend.token_to_id(token)) is None:
            raise SettingsError(f"t5={self.settings.t5} lacks the token {token}. Choose a T5 with T5's own tokenizer.")
        return token_id

    def _tokenize_queries(self, queries: Queries, description_tokens: int) -> Ragged:
        names = self.name_tokens.take(queries.entities)
        all_descriptions = self.graph.entities.descriptions
        descriptions = [all_descriptions[entity] for entity in queries.entities]
        if queries.new_entity_texts is not None:
            is_new = queries.entities == NEW_ENTITY
            new_names = np.where(is_new, queries.new_entity_texts[:, 0], "").tolist()
            new_name_tokens = self.tokenize_texts(new_names, self.settings.name_tokens)
            names = Ragged.join([names.truncate(names.lengths * ~is_new), new_name_tokens])
            descriptions = np.where(is_new, queries.new_entity_texts[:, 1], np.array(descriptions, object)).tolist()
        # The description comes last, so that truncation never removes the relation or the mask.
        segments = [
            names,
            self._repeat_text("|", len(queries)),
            self._relation_tokens.take(queries.relations),
            _repeat_token(self.mask_id, len(queries)),
            self._tokenize_short_texts([format_time(time) for time in queries.times.tolist()]),
            self.tokenize_texts([text and f"| {text}" for text in descriptions], description_tokens),
        ]
        return Ragged.join(segments)

    def _tokenize_edges(self, edges: PathEdges) -> Ragged:
        segments = [
            self._relation_tokens.take(edges.relations),
            self._repeat_text(":", len(edges.relations)),
            self.name_tokens.take(edges.targets),
            self._tokenize_short_texts(edges.time_gaps),
        ]
        return Ragged.join(segments)

    def _truncate_with_eos(self, tokens: Ragged, budget: int) -> Ragged:
        """Return each row truncated and followed by the end-of-sequence token, within `budget` tokens."""
        return Ragged.join([tokens.truncate(budget - 1), _repeat_token(self.tokenizer.separator_id, len(tokens))])

    def _repeat_text(self, text: str, row_count: int) -> Ragged:
        return self._tokenize_short_texts([text]).take(np.zeros(row_count, np.int64))

    def _tokenize_short_texts(self, texts: list[str]) -> Ragged:
        """Return the tokens of `texts` without bare space tokens. Each distinct text is tokenized once."""
        index_by_text: dict[str, int] = {}
        indices = np.array([index_by_text.setdefault(text, len(index_by_text)) for text in texts], np.int64)
        tokens = self.tokenize_texts(list(index_by_text), _SHORT_TEXT_TOKENS)
        return tokens.filter_values(tokens.values != self._space_id).take(indices)

    @cached_property
    def _relation_tokens(self) -> Ragged:
        """A row for each directed relation. A long name keeps its end, and an inverse has the prefix "[by]"."""
        names = self.tokenize_texts(self.graph.relations.names, _MAX_RELATION_NAME_TOKENS)
        names = names.filter_values(names.positions >= names.lengths[names.row_indices] - _RELATION_TOKENS)
        prefixes = self._tokenize_short_texts(["", "[by]"] * len(names))
        return Ragged.join([prefixes, names.take(np.arange(len(names)).repeat(2))])

    @cached_property
    def _special_ids(self) -> np.ndarray:
        return np.array(list(self.tokenizer.backend.get_added_tokens_decoder()))

    @cached_property
    def _space_id(self) -> int:
        """SentencePiece's word-boundary marker, which is a separate token before punctuation."""
        return self._get_token_id("\u2581")


def _repeat_token(token_id: int, row_count: int) -> Ragged:
    return Ragged.from_constant(token_id, np.ones(row_count, np.int64))
