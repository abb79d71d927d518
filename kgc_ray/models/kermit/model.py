"""KERMIT's network: one text encoder for queries and one for entities."""

import copy
from pathlib import Path

import torch

from kgc_ray.errors import SettingsError
from kgc_ray.models.kermit.inputs import TIME_TOKENS
from kgc_ray.models.kermit.settings import KermitSettings
from kgc_ray.nn.encoder import TextEncoder
from kgc_ray.nn.tokenizer import Tokenizer


class BiEncoder(torch.nn.Module):
    """Two encoders with separate weights. A score is the cosine of their outputs."""

    def __init__(self, query_encoder: TextEncoder, entity_encoder: TextEncoder) -> None:
        super().__init__()
        self.query_encoder = query_encoder
        self.entity_encoder = entity_encoder
        query_encoder.role = "query"
        entity_encoder.role = "document"

    @classmethod
    def from_pretrained(cls, directory: Path, settings: KermitSettings, tokenizer: Tokenizer) -> "BiEncoder":
        """Return two copies of the checkpoint in `directory`, if every query that `tokenizer` builds fits."""
        encoder = TextEncoder.from_pretrained(directory, settings.dropout, settings.attention_dropout)
        encoder.is_compiled = settings.compile
        text_tokens = settings.entity_tokens + settings.relation_tokens + settings.predicted_tokens + TIME_TOKENS
        max_query_tokens = text_tokens + tokenizer.max_template_tokens + 2  # two separators
        if max_query_tokens > encoder.max_tokens:
            raise SettingsError(
                f"A query can reach {max_query_tokens} tokens, but {settings.encoder} accepts at most "
                f"{encoder.max_tokens}. Lower entity_tokens, relation_tokens or predicted_tokens."
            )
        return cls(encoder, copy.deepcopy(encoder))

    @classmethod
    def load(cls, directory: Path) -> "BiEncoder":
        """Return the encoders that `save` wrote to `directory`."""
        return cls(*(TextEncoder.load(directory / name) for name in ("query_encoder", "entity_encoder")))

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return next(self.parameters()).device

    def save(self, directory: Path) -> None:
        """Write each encoder to its own subdirectory of `directory`."""
        self.query_encoder.save(directory / "query_encoder")
        self.entity_encoder.save(directory / "entity_encoder")
