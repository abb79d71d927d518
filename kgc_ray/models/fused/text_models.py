"""The pretrained models that signals share: the frozen text encoder, and stored KERMIT and COSIGN models."""

from typing import Any

import numpy as np

from kgc_ray.errors import SettingsError
from kgc_ray.graph.vocabulary import Vocabulary
from kgc_ray.models.context import TrainingContext
from kgc_ray.models.cosign.scorer import CosignScorer
from kgc_ray.models.fused.plan import make_plan
from kgc_ray.models.fused.settings import FusionSettings
from kgc_ray.models.kermit.scorer import KermitScorer
from kgc_ray.nn.entities import has_natural_language
from kgc_ray.nn.frozen import FrozenTextEncoder
from kgc_ray.progress import create_progress_bar
from kgc_ray.storage import Directory

_MAX_ENTITIES_PER_SHARD = 8_192  # bounds the encoding work that an interruption loses


def load_shared_models(context: TrainingContext, settings: FusionSettings) -> dict[str, Any]:
    """Return the shared models that are available without training, by their names in `Signal.shared_models`."""
    models: dict[str, Any] = {}
    if settings.kermit_model:
        models["kermit"] = _load_kermit(context, settings.kermit_model)
    if settings.cosign_model:
        models["cosign"] = _load_cosign(context, settings.cosign_model)
    graph = context.graph
    if has_natural_language(graph.entities) and "text" in make_plan(graph, settings, {"text"}, None).shared_models:
        models["text"] = FrozenTextEncoder.from_pretrained(settings.text_encoder, settings.text_tokens)
    return models


def encode_entities(
    encoder: FrozenTextEncoder, entities: Vocabulary, seen_count: int, work_directory: Directory
) -> FrozenTextEncoder:
    """Return `encoder` with the embeddings of all `entities` cached. Resumes from the shards in `work_directory`.

    The entities from index `seen_count` on occur only in test facts. They are encoded separately and left out of the
    mean, because an embedding's rounding depends on its batch and the test facts must not affect any score.
    """
    sequences = encoder.tokenize_entities(entities)
    shards = np.array_split(np.arange(seen_count), seen_count // _MAX_ENTITIES_PER_SHARD + 1)
    vectors = np.empty((seen_count, encoder.encoder.output_dim), np.float32)
    with create_progress_bar("Encoding entities", seen_count, "entity") as progress_bar:
        for shard_index, rows in enumerate(shards):
            name = f"text/{shard_index}.safetensors"
            if not work_directory.has_file(name):
                work_directory.write_arrays(name, {"vectors": encoder.encode_sequences(sequences.take(rows)).numpy()})
            vectors[rows] = work_directory.read_arrays(name)["vectors"]
            progress_bar.update(len(rows))
    encoder.cache.add_vectors(sequences.take(np.arange(seen_count)), vectors)
    encoder.fit_mean(vectors)
    encoder.encode_cached(sequences.take(np.arange(seen_count, len(sequences))))
    return encoder


def _load_kermit(context: TrainingContext, path: str) -> KermitScorer:
    model = context.load_pretrained_model(path)
    if not isinstance(model.scorer, KermitScorer):
        raise SettingsError(f"{path} is a {model.method} model. kermit_model takes one of --method kermit.")
    if model.leaked_fact_counts:
        split, fact_count = next(iter(model.leaked_fact_counts.items()))
        raise SettingsError(
            f"{path} was trained on {fact_count:,} of this graph's {split} facts. Give a kermit_model that was not."
        )
    return model.scorer.bind_graph(context.encoding_graph)


def _load_cosign(context: TrainingContext, path: str) -> CosignScorer:
    model = context.load_pretrained_model(path)
    if not (isinstance(model.scorer, CosignScorer) and model.scorer.settings.answerer == "t5"):
        raise SettingsError(f"{path} has no COSIGN generator. cosign_model takes a model of --method cosign.")
    if not model.has_same_graph:
        raise SettingsError(f"{path} was trained on another graph. Give a cosign_model that was trained on this one.")
    return model.scorer.bind_graph(context.encoding_graph)
