"""The token sequences that KERMIT's encoders read.

Each segment (entity, relation, predicted text) is tokenized once, within its own budget, and joined for each batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

import numpy as np
from safetensors.numpy import load_file, save_file

from kgc_ray.graph.facts import NEW_ENTITY, Queries, format_time
from kgc_ray.graph.graph import Graph
from kgc_ray.graph.ragged import Ragged
from kgc_ray.graph.vocabulary import Vocabulary
from kgc_ray.models.kermit.enrichment import Enrichment, list_relation_phrases
from kgc_ray.models.kermit.settings import KermitSettings
from kgc_ray.nn.entities import format_entity_texts
from kgc_ray.nn.sentence_config import Role
from kgc_ray.nn.tokenizer import Tokenizer

TIME_TOKENS = 12  # the token budget of a query's date
_MAX_PHRASE_TOKENS = 512  # tokens of a relation phrase that are read before its middle is dropped
_TOKENS_FILE = "entity_tokens.safetensors"

RowEntityPairs = tuple[np.ndarray, np.ndarray]  # row indices of a batch, and an entity index for each


@dataclass(frozen=True)
class EntityTokens:
    """Token ids with one row for each entity. The field names are the keys of the stored file."""

    texts: Ragged  # name and description, with the document prompt
    mentions: Ragged  # ", name", for the neighbour lists of other entities; empty if `neighbours` is 0
    query_texts: Ragged | None = None  # name and description with the query prompt, if that differs

    @classmethod
    def from_vocabulary(cls, entities: Vocabulary, tokenizer: Tokenizer, settings: KermitSettings) -> Self:
        """Tokenize `entities`, each within `settings.entity_tokens`."""
        mentions = [f", {name}" for name in entities.names] if settings.neighbours else []
        texts = format_entity_texts(entities.names, entities.descriptions)
        budget = settings.entity_tokens
        prompts = tokenizer.template.prompts
        return cls(
            tokenizer.tokenize_with_prompt(texts, budget, "document"),
            tokenizer(mentions, budget),
            None if prompts["query"] == prompts["document"] else tokenizer.tokenize_with_prompt(texts, budget, "query"),
        )

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Return the tokens that `save` wrote to `directory`."""
        arrays = load_file(directory / _TOKENS_FILE)
        names = [field.name for field in fields(cls) if field.name in arrays]
        return cls(**{name: Ragged(arrays[name], arrays[f"{name}_lengths"]) for name in names})

    def save(self, directory: Path) -> None:
        """Write the values and row lengths of each field to `directory`."""
        tokens_by_name = {name: tokens for name, tokens in vars(self).items() if tokens is not None}
        values = {name: tokens.values for name, tokens in tokens_by_name.items()}
        lengths = {f"{name}_lengths": tokens.lengths for name, tokens in tokens_by_name.items()}
        save_file(values | lengths, directory / _TOKENS_FILE)

    def get_texts(self, role: Role) -> Ragged:
        """Return every entity's tokens, behind the prompt of `role`."""
        return self.query_texts if role == "query" and self.query_texts is not None else self.texts


class KermitInputBuilder:
    """Builds the inputs of both encoders for `graph`. Its entities are tokenized unless `entity_tokens` is given."""

    def __init__(
        self,
        graph: Graph,
        tokenizer: Tokenizer,
        settings: KermitSettings,
        enrichment: Enrichment,
        entity_tokens: EntityTokens | None = None,
    ) -> None:
        self.graph = graph
        self.tokenizer = tokenizer
        self.settings = settings
        self.enrichment = enrichment
        self.entity_tokens = entity_tokens or EntityTokens.from_vocabulary(graph.entities, tokenizer, settings)
        self.phrases = list_relation_phrases(
            graph.relations, enrichment.relation_phrases, llm_inverses=settings.llm_inverses
        )
        self._relation_tokens = _truncate_middle(tokenizer(self.phrases, _MAX_PHRASE_TOKENS), settings.relation_tokens)

    def bind_graph(self, graph: Graph) -> "KermitInputBuilder":
        """Return a builder for `graph`, which reuses the entity tokens if the vocabulary is the same object."""
        entity_tokens = self.entity_tokens if graph.entities is self.graph.entities else None
        return KermitInputBuilder(graph, self.tokenizer, self.settings, self.enrichment, entity_tokens)

    def tokenize_predicted_texts(self, texts: Sequence[str]) -> Ragged:
        """Return the tokens of each predicted text, for `build_query_inputs`."""
        if self.settings.layout == "predicted-only":  # the text starts the query, so it has the prompt
            return self.tokenizer.tokenize_with_prompt(texts, self.settings.predicted_tokens, "query")
        return self.tokenizer(texts, self.settings.predicted_tokens)

    def build_entity_inputs(self, entities: np.ndarray, masked_neighbours: RowEntityPairs | None = None) -> Ragged:
        """Return "[CLS] entity [SEP]" for each of `entities`. Neighbour lists omit `masked_neighbours`."""
        segments = self._build_entity_segments(entities, masked_neighbours, "document")
        return self.tokenizer.join_with_special_tokens(segments)

    def build_query_inputs(
        self, queries: Queries, predicted_tokens: Ragged, masked_neighbours: RowEntityPairs | None = None
    ) -> Ragged:
        """Return "[CLS] entity [SEP] relation [SEP] predicted text [SEP]", or another `layout`, for each query.

        `predicted_tokens` has a row for each query, which may be empty. Neighbour lists omit `masked_neighbours`.
        """
        if self.settings.layout == "predicted-only":
            return self.tokenizer.join_with_special_tokens(predicted_tokens)
        segments = [
            self._build_query_entity_segments(queries, masked_neighbours),
            Ragged.from_constant(self.tokenizer.separator_id, np.ones(len(queries), np.int64)),
            self._relation_tokens.take(queries.relations),
        ]
        if queries.times.any():
            days, day_indices = np.unique(queries.times, return_inverse=True)
            segments.append(self.tokenizer([format_time(day) for day in days], TIME_TOKENS).take(day_indices))
        if self.settings.layout == "sep":
            segments.append(Ragged.from_constant(self.tokenizer.separator_id, predicted_tokens.lengths > 0))
        return self.tokenizer.join_with_special_tokens(*segments, predicted_tokens)

    def _build_query_entity_segments(self, queries: Queries, masked_neighbours: RowEntityPairs | None) -> Ragged:
        """Return each query entity's tokens. Those of a new entity come from the query's own text."""
        existing_segments = self._build_entity_segments(np.maximum(queries.entities, 0), masked_neighbours, "query")
        if queries.new_entity_texts is None:
            return existing_segments
        texts = format_entity_texts(queries.new_entity_texts[:, 0].tolist(), queries.new_entity_texts[:, 1].tolist())
        new_segments = self.tokenizer.tokenize_with_prompt(texts, self.settings.entity_tokens, "query")
        is_new = queries.entities == NEW_ENTITY
        return Ragged.stack([existing_segments, new_segments]).take(np.arange(len(queries)) + len(queries) * is_new)

    def _build_entity_segments(
        self, entities: np.ndarray, masked_neighbours: RowEntityPairs | None, role: Role
    ) -> Ragged:
        """Return each entity's text, followed by the names of its neighbours as far as the budget allows."""
        texts = self.entity_tokens.get_texts(role).take(entities)
        if not self.settings.neighbours:
            return texts
        neighbours = self.graph.neighbours.take(entities)
        if masked_neighbours is not None:
            masked_rows, masked_entities = masked_neighbours
            entity_count = len(self.graph.entities)
            keys = neighbours.row_indices * entity_count + neighbours.values
            masked_keys = masked_rows.astype(np.int64) * entity_count + masked_entities
            neighbours = neighbours.filter_values(~np.isin(keys, masked_keys))
        mentions = neighbours.truncate(self.settings.neighbours).expand_values(self.entity_tokens.mentions)
        budget = self.settings.entity_tokens + self.tokenizer.count_prompt_tokens(role)
        return Ragged.join([texts, mentions]).truncate(budget)


def _truncate_middle(phrases: Ragged, budget: int) -> Ragged:
    """Drop the middle tokens of each phrase that exceeds `budget`.

    The start marks an inverse, and the end distinguishes path-like names such as Freebase's.
    """
    prefix_length = -(-budget // 4)
    suffix_starts = phrases.lengths[phrases.row_indices] - budget + prefix_length
    return phrases.filter_values((phrases.positions < prefix_length) | (phrases.positions >= suffix_starts))
