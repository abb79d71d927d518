"""A pretrained text encoder that is never trained, with a cache of its embeddings."""

import hashlib
import json
import threading
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
import torch
from safetensors.numpy import load_file, save_file

from kgc_ray.graph.facts import NEW_ENTITY, Queries
from kgc_ray.graph.graph import Graph
from kgc_ray.graph.ragged import Ragged
from kgc_ray.graph.vocabulary import Vocabulary
from kgc_ray.nn.encoder import TextEncoder
from kgc_ray.nn.entities import format_entity_texts
from kgc_ray.nn.pretrained import fetch_pretrained
from kgc_ray.nn.sentence_config import Role
from kgc_ray.nn.tokenizer import Tokenizer
from kgc_ray.nn.vectors import VectorCache, hash_rows
from kgc_ray.training import hardware
from kgc_ray.training.settings import Precision

_ARRAYS_FILE = "frozen.safetensors"
_ENCODER_DIRECTORY = "encoder"
_MAX_SAMPLED_ENTITIES = 2_000  # entities that are tokenized to estimate the mean sequence length


class FrozenTextEncoder:
    """Embeds entities and relation phrases.

    The `embed_` methods subtract the mean entity embedding and then L2-normalize, since some encoders are
    anisotropic: all of their embeddings have a high cosine. The `encode_` methods return the encoder's own output.
    """

    def __init__(
        self, encoder_files: dict[str, bytes], tokenizer: Tokenizer, max_tokens: int, mean_embedding: np.ndarray
    ) -> None:
        """`encoder_files` are the contents, by name, of what `TextEncoder.save` wrote."""
        self._encoder_files = encoder_files
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens
        self._mean_embedding = mean_embedding
        self.cache = VectorCache.empty(len(mean_embedding))
        self._lock = threading.RLock()
        self._last_embedded: tuple[Vocabulary, np.ndarray] | None = None
        self._keys_by_digest: dict[str, np.ndarray] = {}  # the last vocabulary's cache keys, by a digest of its text

    @classmethod
    def from_pretrained(cls, name: str, max_tokens: int) -> Self:
        """Return the encoder `name` (a hub name or a directory), which truncates each text to `max_tokens`."""
        directory = fetch_pretrained(name)
        encoder = TextEncoder.from_pretrained(directory)
        with TemporaryDirectory() as temporary_directory:
            encoder.save(Path(temporary_directory))
            encoder_files = _read_files(Path(temporary_directory))
        tokenizer = Tokenizer.from_pretrained(directory)
        max_tokens = min(max_tokens, encoder.max_tokens - tokenizer.max_template_tokens)
        frozen = cls(encoder_files, tokenizer, max_tokens, np.zeros(encoder.output_dim, np.float32))
        frozen.encoder = encoder.eval()
        return frozen

    @classmethod
    def load(cls, directory: Path, graph: Graph) -> Self:
        """Return what `save` wrote to `directory`. `graph` is unused: all shared models load with this signature."""
        arrays = load_file(directory / _ARRAYS_FILE)
        max_tokens = int(arrays.pop("tokens")[0])
        mean_embedding = arrays.pop("centre")
        frozen = cls(_read_files(directory / _ENCODER_DIRECTORY), Tokenizer.load(directory), max_tokens, mean_embedding)
        frozen.cache = VectorCache.load(directory)
        frozen._keys_by_digest = arrays
        return frozen

    def save(self, directory: Path) -> None:
        """Write the encoder, its tokenizer, the cache and the mean embedding to `directory`."""
        _write_files(self._encoder_files, directory / _ENCODER_DIRECTORY)
        self._tokenizer.save(directory)
        self.cache.save(directory)
        arrays = {"centre": self._mean_embedding, "tokens": np.array([self._max_tokens])}
        save_file(arrays | self._keys_by_digest, directory / _ARRAYS_FILE)

    @cached_property
    def encoder(self) -> TextEncoder:
        """The network. It is built on first use, since importing transformers takes seconds."""
        with TemporaryDirectory() as temporary_directory:
            _write_files(self._encoder_files, Path(temporary_directory))
            return TextEncoder.load(Path(temporary_directory)).eval()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_lock", "encoder")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def estimate_flops(self, entities: Vocabulary) -> float:
        """Return the approximate floating-point operations of encoding all `entities`."""
        stride = -(-len(entities) // _MAX_SAMPLED_ENTITIES)
        texts = format_entity_texts(entities.names[::stride], entities.descriptions[::stride])
        return float(self.tokenize_texts(texts).lengths.mean()) * len(entities) * self.encoder.flops_per_token

    def fit_mean(self, embeddings: np.ndarray) -> None:
        """Set the mean that the `embed_` methods subtract to that of `embeddings` [entities, dim]."""
        self._mean_embedding = embeddings.mean(axis=0, dtype=np.float64).astype(np.float32)
        self._last_embedded = None

    def embed_entities(self, entities: Vocabulary) -> np.ndarray:
        """Return the embeddings [entities, dim]. The array is reused for the same vocabulary: do not modify it."""
        with self._lock:
            if self._last_embedded is None or self._last_embedded[0] is not entities:
                digest = hashlib.sha256(json.dumps([entities.names, entities.descriptions]).encode()).hexdigest()
                if digest not in self._keys_by_digest:  # tokenizing all entities would dominate a cold start
                    sequences = self.tokenize_entities(entities)
                    self.encode_cached(sequences)
                    self._keys_by_digest = {digest: hash_rows(sequences)}
                embeddings = self.cache.get_by_keys(self._keys_by_digest[digest]).numpy()
                self._last_embedded = entities, self._centre_in_place(embeddings)
            return self._last_embedded[1]

    def embed_phrases(self, texts: Sequence[str]) -> np.ndarray:
        """Return the embeddings [texts, dim] of relation phrases, which have the query prompt."""
        return self._centre_in_place(self.encode_cached(self.tokenize_texts(texts, "query"), "query"))

    def embed_query_entities(self, entities: Vocabulary, queries: Queries) -> np.ndarray:
        """Return the embeddings [queries, dim] of the query entities. Those of new entities are not cached."""
        embeddings = self.embed_entities(entities)[queries.entities]
        new_rows = np.flatnonzero(queries.entities == NEW_ENTITY)
        if len(new_rows) and queries.new_entity_texts is not None:
            names, descriptions = queries.new_entity_texts[new_rows].T.tolist()
            sequences = self.tokenize_texts(format_entity_texts(names, descriptions))
            embeddings[new_rows] = self._centre_in_place(self.encode_sequences(sequences, "fp32").numpy())
        return embeddings

    def tokenize_entities(self, entities: Vocabulary) -> Ragged:
        """Return the encoder's input for each entity, with the document prompt."""
        return self.tokenize_texts(format_entity_texts(entities.names, entities.descriptions))

    def tokenize_texts(self, texts: Sequence[str], role: Role = "document") -> Ragged:
        """Return the encoder's input for each of `texts`, with special tokens and the prompt of `role`."""
        tokens = self._tokenizer.tokenize_with_prompt(texts, self._max_tokens, role)
        return self._tokenizer.join_with_special_tokens(tokens)

    def encode_cached(self, sequences: Ragged, role: Role = "document") -> np.ndarray:
        """Return the encoder's output [sequences, dim], computing and caching only what the cache lacks."""
        with self._lock:
            return self.cache.get_or_encode(sequences, partial(self.encode_sequences, role=role)).numpy()

    def encode_sequences(
        self, sequences: Ragged, precision: Precision = "auto", role: Role = "document"
    ) -> torch.Tensor:
        """Return the encoder's output [sequences, dim] on the CPU, bypassing the cache."""
        device = hardware.get_default_device()
        dtype = hardware.resolve_dtype(precision, device)
        with torch.no_grad(), hardware.autocast(device, dtype):
            return torch.as_tensor(self.encoder.to(device)(sequences, role=role)).cpu()

    def _centre_in_place(self, embeddings: np.ndarray) -> np.ndarray:
        """Subtract the mean embedding from `embeddings`, L2-normalize them and return them."""
        centred = torch.from_numpy(embeddings).sub_(torch.from_numpy(self._mean_embedding))
        return torch.nn.functional.normalize(centred, out=centred).numpy()


def _read_files(directory: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def _write_files(contents_by_name: dict[str, bytes], directory: Path) -> None:
    directory.mkdir(exist_ok=True)
    for name, content in contents_by_name.items():
        (directory / name).write_bytes(content)
