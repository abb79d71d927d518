"""What is known of each entity apart from its facts: its text, types and properties."""

import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

from kgc_ray.graph.ragged import Ragged
from kgc_ray.graph.vocabulary import Vocabulary

_WORD_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_WORD = re.compile(r"[^\W_]+")
_MAX_TEXT_WORDS = 60  # of a description
_STEM_LENGTH = 6  # leading characters by which words are compared
_MAX_MENTION_WORDS = 5  # in a name that another entity's text mentions
_MAX_NAMESAKES = 8  # entities with one name, above which a mention of it is ignored
_MAX_ROW_ATTRIBUTES = 256  # per entity and matrix; a hub's other attributes are dropped
_MAX_NUMERIC_PROPERTIES = 8  # the most frequent ones are compared between a head and its tail
_QUANTILE_COUNT = 10  # bins of a numeric property
TEXT_DIM = 128  # maximum dimension of the text embeddings


@dataclass(frozen=True)
class EntityAttributes:
    """The inputs of the audit's features that do not depend on any fact."""

    name_words: sparse.csr_array  # [entities, words], of `weight_attributes`
    words: sparse.csr_array  # the same for the name and the description
    categories: sparse.csr_array  # [entities, types and property values], binary
    quantiles: np.ndarray  # [entities, numeric properties], in 0-1 or NaN
    embeddings: np.ndarray  # [entities, dim], L2-normalized
    mentions: np.ndarray  # [mentions, 3]: the entity, 0 for its name or 1 for its description, the mentioned entity

    @classmethod
    def from_vocabulary(cls, entities: Vocabulary, text_embeddings: np.ndarray | None) -> Self:
        """Index `entities`. Without `text_embeddings` [entities, dim], their words are embedded by truncated SVD."""
        names, descriptions = (
            [[word.removesuffix("s") for word in split_words(text)[:_MAX_TEXT_WORDS]] for text in texts]
            for texts in (entities.names, entities.descriptions)
        )
        stems = build_token_matrix([[word[:_STEM_LENGTH] for word in words] for words in names + descriptions])
        name_stems = stems[: len(entities)]
        words = weight_attributes(name_stems + stems[len(entities) :])
        embeddings = words if text_embeddings is None else text_embeddings - text_embeddings.mean(axis=0)
        categories, quantiles = _encode_categories(entities)
        return cls(
            weight_attributes(name_stems),
            words,
            categories,
            quantiles,
            reduce_dimension(embeddings, TEXT_DIM),
            _find_mentions(names, descriptions),
        )


def split_words(text: str) -> list[str]:
    """Return the words of `text` in lower case, without Latin accents. Underscores and camel case separate words."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text)))
    return _WORD.findall(_WORD_BOUNDARY.sub(" ", text).casefold())


def build_token_matrix(token_lists: list[list[str]]) -> sparse.csr_array:
    """Return the binary matrix [lists, distinct tokens]."""
    indices: dict[str, int] = {}
    rows = Ragged.from_lists([[indices.setdefault(token, len(indices)) for token in tokens] for tokens in token_lists])
    return build_binary_matrix(rows.row_indices, rows.values, len(rows))


def build_binary_matrix(
    rows: np.ndarray, columns: np.ndarray, row_count: int, column_count: int | None = None
) -> sparse.csr_array:
    """Return the matrix with a 1 at each (row, column). It has at least one column."""
    shape = (row_count, max(column_count or int(columns.max(initial=0)) + 1, 1))
    return sparse.csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape).sign()


def weight_attributes(matrix: sparse.csr_array) -> sparse.csr_array:
    """Return `matrix` [entities, attributes] with IDF weights and L2-normalized rows of bounded length."""
    matrix = sparse.csr_array(matrix, dtype=np.float32, copy=True)
    frequencies = np.bincount(matrix.indices, minlength=matrix.shape[1])[matrix.indices]
    row_lengths = np.repeat(np.diff(matrix.indptr), np.diff(matrix.indptr))
    is_kept = np.random.default_rng(0).random(matrix.nnz) * row_lengths < _MAX_ROW_ATTRIBUTES
    matrix.data *= np.log1p(matrix.shape[0] / frequencies) * is_kept
    matrix.eliminate_zeros()
    return sparse.csr_array(normalize(matrix))


def reduce_dimension(matrix: sparse.csr_array | np.ndarray, dim: int) -> np.ndarray:
    """Return the L2-normalized rows of `matrix` in its leading `dim` singular directions."""
    left, singular_values, _ = randomized_svd(matrix, min(dim, *matrix.shape), n_iter=2, random_state=0)
    return np.ascontiguousarray(normalize(left * singular_values), np.float32)


def _encode_categories(entities: Vocabulary) -> tuple[sparse.csr_array, np.ndarray]:
    """Return the `categories` and the `quantiles` of `EntityAttributes`."""
    blocks = [build_binary_matrix(entities.types.row_indices, entities.types.values, len(entities))]
    quantiles: list[np.ndarray] = []
    table = entities.properties.table
    for name, summary in entities.properties.summarize_values().items():
        if summary["kind"] == "text":
            continue
        rows = table.filter(pc.equal(table["property"], name))
        if summary["kind"] == "category":
            columns = pa.concat_arrays(rows["value"].chunks).dictionary_encode().indices.to_numpy()
        else:
            rows = rows.filter(pc.is_valid(rows["number"]))
            numbers = rows["number"].to_numpy()
            ranks = np.searchsorted(np.sort(numbers), numbers) / len(numbers)
            columns = (ranks * _QUANTILE_COUNT).astype(int)
            if len(quantiles) < _MAX_NUMERIC_PROPERTIES:
                quantiles.append(np.full(len(entities), np.nan))
                quantiles[-1][rows["entity"].to_numpy()] = ranks
        blocks.append(build_binary_matrix(rows["entity"].to_numpy(), columns, len(entities)))
    return sparse.hstack(blocks, "csr"), np.array(quantiles, np.float32).reshape(-1, len(entities)).T


def _find_mentions(names: list[list[str]], descriptions: list[list[str]]) -> np.ndarray:
    """Return the `mentions` of `EntityAttributes`: the entities whose whole name occurs in another's words."""
    entities_by_name = defaultdict(list)
    for entity, words in enumerate(names):
        entities_by_name[tuple(words)].append(entity)
    prefixes = {name[:length] for name in entities_by_name for length in range(1, _MAX_MENTION_WORDS + 1)}
    mentions: set[tuple[int, int, int]] = set()
    for field, texts in enumerate((names, descriptions)):
        for entity, words in enumerate(texts):
            for start in range(len(words)):
                for stop in range(start + 1, len(words) + 1):
                    if (phrase := tuple(words[start:stop])) not in prefixes:
                        break
                    if len(mentioned := entities_by_name.get(phrase, [])) <= _MAX_NAMESAKES:
                        mentions.update((entity, field, other) for other in mentioned if other != entity)
    return np.array(sorted(mentions), np.int32).reshape(-1, 3)
