"""The text that an LLM generated for a graph. It is keyed by id, so it applies to any graph with those ids."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from kgc_ray.graph.facts import Queries
from kgc_ray.graph.graph import Graph
from kgc_ray.graph.ragged import find_sorted
from kgc_ray.graph.vocabulary import Vocabulary

RELATION_PHRASES_SCHEMA = pa.schema([(name, pa.string()) for name in ("relation", "phrase", "inverse")])
PREDICTED_TEXT_SCHEMA = pa.schema([(name, pa.string()) for name in ("entity", "relation", "asks_for", "text")])
_FILE_NAMES = ("wording.parquet", "predicted.parquet")  # in the order of the fields of `Enrichment`


@dataclass(frozen=True)
class Enrichment:
    """A phrase and an inverse phrase for each relation, and a predicted description of each query's answer."""

    relation_phrases: pa.Table  # RELATION_PHRASES_SCHEMA
    predicted_texts: pa.Table  # PREDICTED_TEXT_SCHEMA; `asks_for` is "head" or "tail"

    @classmethod
    def empty(cls) -> Self:
        """Return an enrichment with no rows."""
        return cls(RELATION_PHRASES_SCHEMA.empty_table(), PREDICTED_TEXT_SCHEMA.empty_table())

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Return the enrichment that `save` wrote to `directory`."""
        return cls(*(pq.ParquetFile(directory / name).read() for name in _FILE_NAMES))

    def save(self, directory: Path) -> None:
        """Write both tables to `directory`, as Parquet."""
        for name, table in zip(_FILE_NAMES, (self.relation_phrases, self.predicted_texts), strict=True):
            pq.write_table(table, directory / name, compression="zstd")

    def compute_fingerprint(self) -> str:
        """Return the SHA-256 hex digest of both tables' contents."""
        digest = hashlib.sha256()
        for column in (*self.relation_phrases.columns, *self.predicted_texts.columns):
            digest.update("\0".join(column.to_pylist()).encode())
        return digest.hexdigest()


def list_relation_phrases(relations: Vocabulary, phrase_table: pa.Table, *, llm_inverses: bool = True) -> list[str]:
    """Return a phrase for each directed relation: relation `r` at index `2 * r`, and its inverse at `2 * r + 1`.

    A phrase comes from `phrase_table`, or else is the relation's name. One that several relations have is followed by
    the name, to keep them distinct. A missing inverse, or any without `llm_inverses`, is "inverse" and the phrase.
    """
    rows_by_id = {row["relation"]: row for row in phrase_table.to_pylist()}
    use_counts = Counter((column, row[column]) for row in rows_by_id.values() for column in ("phrase", "inverse"))

    def get_phrase(relation_id: str, name: str, column: str) -> str:
        text = rows_by_id.get(relation_id, {}).get(column) or ""
        return f"{text} ({name})" if text and use_counts[column, text] > 1 else text

    phrases = []
    for relation_id, name in zip(relations.ids, relations.names, strict=True):
        phrase = get_phrase(relation_id, name, "phrase") or name
        inverse = get_phrase(relation_id, name, "inverse") if llm_inverses else ""
        phrases += [phrase, inverse or f"inverse {phrase}"]
    return phrases


def build_predicted_text_table(graph: Graph, queries: Queries, texts: pa.Array) -> pa.Table:
    """Return a table of `PREDICTED_TEXT_SCHEMA` that pairs each of `queries`, by its ids in `graph`, with its text."""
    entity_ids = graph.entities.table["id"].take(queries.entities)
    relation_ids = graph.relations.table["id"].take(queries.relations // 2)
    missing_sides = pa.array(["tail", "head"]).take(queries.relations % 2)
    return pa.table([entity_ids, relation_ids, missing_sides, texts], PREDICTED_TEXT_SCHEMA)


class PredictedTextIndex:
    """Looks up the queries of `graph` in a `table` of `PREDICTED_TEXT_SCHEMA`. A query's time is ignored."""

    def __init__(self, table: pa.Table, graph: Graph) -> None:
        entities = graph.entities.find_ids(table["entity"])
        relations = graph.relations.find_ids(table["relation"])
        directed_relations = 2 * relations + pc.equal(table["asks_for"], "head").to_numpy()
        rows = np.flatnonzero((entities >= 0) & (relations >= 0))
        self._relation_count = len(graph.relations)
        keys = Queries(entities, directed_relations, np.zeros_like(entities))[rows].encode_keys(self._relation_count)
        order = np.argsort(keys)
        self._keys = keys[order]
        self._rows = rows[order]
        self._texts = table["text"].combine_chunks()

    def __call__(self, queries: Queries) -> list[str]:
        """Return the text of each of `queries`, or "" where none is stored."""
        if not len(self._keys):
            return [""] * len(queries)
        indices = find_sorted(self._keys, queries.drop_times().encode_keys(self._relation_count))
        return list(self._texts.take(pa.array(self._rows[indices], mask=indices < 0)).fill_null("").to_pylist())
