"""Tokenization within a token budget, with the special tokens and prompts that a model declares."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from pydantic import BaseModel

from kgc_ray.graph.ragged import Ragged
from kgc_ray.nn.pretrained import translate_load_errors
from kgc_ray.nn.sentence_config import Role, read_prompts, requires_lowercase

_TOKENIZER_FILE = "tokenizer.json"
_TEMPLATE_FILE = "input_template.json"
_MAX_CHARACTERS_PER_TOKEN = 16  # text is truncated to this multiple of the budget before it is tokenized
_BATCH_SIZE = 16_384  # texts in one call of the back end


class InputTemplate(BaseModel):
    """What surrounds the text in an encoder's input."""

    leading_ids: list[int]  # special tokens: [CLS] for BERT, none for most decoders
    trailing_ids: list[int]
    prompts: dict[Role, str] = {"query": "", "document": ""}


@dataclass(frozen=True)
class Tokenizer:
    """A fast tokenizer that never pads, and that treats a special token spelled in a text as ordinary text."""

    backend: tokenizers.Tokenizer
    start_id: int  # [CLS]
    separator_id: int  # [SEP]
    template: InputTemplate

    @classmethod
    def from_pretrained(cls, directory: Path) -> "Tokenizer":
        """Return the tokenizer of the pretrained model in `directory`, or raise `ModelError`."""
        from transformers import AutoTokenizer

        with translate_load_errors(directory):
            backend = AutoTokenizer.from_pretrained(directory, trust_remote_code=False).backend_tokenizer
            if requires_lowercase(directory):
                normalizers = [tokenizers.normalizers.Lowercase(), backend.normalizer]
                backend.normalizer = tokenizers.normalizers.Sequence([step for step in normalizers if step is not None])
            tokenizer = cls._from_backend(backend)
            sample = backend.encode("a")
            text_indices = np.flatnonzero(np.logical_not(sample.special_tokens_mask))
            template = InputTemplate(
                leading_ids=sample.ids[: text_indices[0]],
                trailing_ids=sample.ids[text_indices[-1] + 1 :],
                prompts=read_prompts(directory),
            )
            return replace(tokenizer, template=template)

    @classmethod
    def load(cls, directory: Path) -> "Tokenizer":
        """Return what `save` wrote to `directory`. A model that was stored without a template has no prompts."""
        path = directory / _TEMPLATE_FILE
        template = InputTemplate.model_validate_json(path.read_bytes()) if path.exists() else None
        return cls._from_backend(tokenizers.Tokenizer.from_file(str(directory / _TOKENIZER_FILE)), template)

    @classmethod
    def _from_backend(cls, backend: tokenizers.Tokenizer, template: InputTemplate | None = None) -> "Tokenizer":
        backend.no_padding()
        backend.no_truncation()
        special_ids = backend.encode("").ids  # T5 has only a trailing one
        if not special_ids:
            raise ValueError("its tokenizer adds no special token that could separate the parts of an input")
        backend.encode_special_tokens = True  # "[SEP]" in a description is text
        template = template or InputTemplate(leading_ids=special_ids[:1], trailing_ids=special_ids[-1:])
        return cls(backend, special_ids[0], special_ids[-1], template)

    def save(self, directory: Path) -> None:
        """Write the tokenizer and its template to `directory`."""
        self.backend.save(str(directory / _TOKENIZER_FILE))
        (directory / _TEMPLATE_FILE).write_text(self.template.model_dump_json(indent=2), encoding="utf-8")

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickling the back end resets its `encode_special_tokens`.
        return Tokenizer._from_backend, (self.backend, self.template)

    @property
    def max_template_tokens(self) -> int:
        """The maximum number of tokens that the special tokens and a prompt add to an input."""
        prompt_count = max(map(self.count_prompt_tokens, self.template.prompts))
        return len(self.template.leading_ids) + prompt_count + len(self.template.trailing_ids)

    def count_prompt_tokens(self, role: Role) -> int:
        """Return the token count of the prompt of `role`. A trailing space belongs to the text's first token."""
        prompt = self.template.prompts[role].rstrip(" ")
        return len(self.backend.encode(prompt, add_special_tokens=False)) if prompt else 0

    def count_prefix_tokens(self) -> dict[Role, int]:
        """Return, for each role with a prompt, how many leading tokens `include_prompt=false` excludes from pooling."""
        return {
            role: len(self.template.leading_ids) + len(self.backend.encode(prompt, add_special_tokens=False))
            for role, prompt in self.template.prompts.items()
            if prompt
        }

    def tokenize_with_prompt(self, texts: Sequence[str], budget: int, role: Role) -> Ragged:
        """Return the tokens of each text behind the prompt of `role`, which does not count against `budget`."""
        if prompt := self.template.prompts[role]:
            return self([prompt + text for text in texts], budget + self.count_prompt_tokens(role))
        return self(texts, budget)

    def join_with_special_tokens(self, *parts: Ragged) -> Ragged:
        """Return each row of `parts` concatenated, between the template's leading and trailing special tokens."""
        row_count = len(parts[0])
        leading, trailing = (
            Ragged(np.tile(np.array(ids, np.int32), row_count), np.full(row_count, len(ids), np.int64))
            for ids in (self.template.leading_ids, self.template.trailing_ids)
        )
        return Ragged.join([leading, *parts, trailing])

    def __call__(self, texts: Sequence[str], budget: int) -> Ragged:
        """Return the first `budget` token ids of each of `texts`, without a prompt or special tokens."""
        batches = [Ragged.from_constant(0, np.zeros(0, np.int64))]
        max_characters = budget * _MAX_CHARACTERS_PER_TOKEN
        for start in range(0, len(texts), _BATCH_SIZE):
            truncated_texts = [text[:max_characters] for text in texts[start : start + _BATCH_SIZE]]
            encodings = self.backend.encode_batch_fast(truncated_texts, add_special_tokens=False)
            batches.append(Ragged.from_lists([encoding.ids[:budget] for encoding in encodings]))
        return Ragged.stack(batches)
