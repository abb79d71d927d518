"""The `hf:` back end: a transformers model in this process, with llguidance constraining it to the schema."""

from collections import deque
from collections.abc import Iterator
from inspect import signature
from typing import Any, ClassVar

import llguidance
import llguidance.hf
import numpy as np
import torch
from transformers import AutoModelForCausalLM, DynamicCache

from kgc_ray.errors import LlmError
from kgc_ray.llm.backend import PROMPT_TOO_LONG_ERROR, TRUNCATED_ERROR, Request, Response
from kgc_ray.llm.chat import check_chat_model, load_tokenizer, tokenize_chat
from kgc_ray.llm.settings import LlmConfig
from kgc_ray.nn.attention import disable_cudnn_attention
from kgc_ray.nn.pretrained import fetch_pretrained, load_config, load_weights
from kgc_ray.training import hardware

_KV_CACHE_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}
_BATCH_ROUNDS = 2  # stage batch size in units of `concurrency`; small, because progress is reported per batch
_MIN_TEMPERATURE = 1e-6  # lower bound of the divisor of logits


class LocalModelBackend:
    """Decodes up to `concurrency` prompts at a time, on the default device."""

    is_compute_bound: ClassVar[bool] = True

    def __init__(self, llm: LlmConfig) -> None:
        self._settings = llm.settings
        self._device = hardware.get_default_device()
        directory = fetch_pretrained(llm.model)
        dtype = hardware.resolve_dtype("auto", self._device)
        self._tokenizer = load_tokenizer(llm)
        self._model: Any = load_weights(AutoModelForCausalLM, directory, dtype=dtype).to(self._device).eval()
        # transformers renamed this argument between the releases that vLLM allows and the newest.
        self._cache_argument = "cache" if "cache" in signature(self._model.forward).parameters else "past_key_values"
        self._grammar_tokenizer = llguidance.hf.from_tokenizer(self._tokenizer, self._model.config.vocab_size)

    @staticmethod
    def check(llm: LlmConfig) -> None:
        """Raise `LlmError` unless `llm.model` is a chat model whose layers all keep a key-value cache."""
        check_chat_model(llm)
        config = load_config(fetch_pretrained(llm.model, weights=False)).get_text_config()
        if set(getattr(config, "layer_types", None) or ()) - _KV_CACHE_LAYER_TYPES:
            raise LlmError(
                f"{llm.model} has layers whose state cannot be batched here. Run it as vllm:, or on a server."
            )

    @staticmethod
    def get_batch_size(llm: LlmConfig) -> int:
        """Return the number of prompts in one batch of a `GenerationStage`."""
        return llm.settings.concurrency * _BATCH_ROUNDS

    @staticmethod
    def get_gpu_count(llm: LlmConfig, *, has_gpu: bool) -> int:
        """Return 1 if the runner has a GPU, and otherwise 0."""
        return int(has_gpu)

    def stream(self, pending: deque[Request], schema: dict[str, Any]) -> Iterator[list[Response]]:
        """Yield the responses to the requests in `pending` as they finish, constrained to the JSON `schema`."""
        # With flexible whitespace, a model could emit spaces until `max_tokens`.
        spacing: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, defaults=spacing)
        while pending:
            requests: list[Request] = []
            prompts = []
            while pending and len(requests) < self._settings.concurrency:
                request = pending.popleft()
                tokens = tokenize_chat(self._tokenizer, request)
                if len(tokens) + self._settings.max_tokens > self._settings.context_tokens:
                    yield [Response(request, error=PROMPT_TOO_LONG_ERROR, is_model_output=False)]
                else:
                    requests.append(request)
                    prompts.append(tokens)
            if requests:
                yield from self._generate_responses(requests, prompts, grammar)

    def close(self) -> None:
        """Release the model's weights."""
        self._model = None

    # Not `generate`, which repeats the shared prefix and keeps finished rows: 2.3 times the CPU time for 16 prompts.
    @torch.no_grad()
    def _generate_responses(
        self, requests: list[Request], prompts: list[list[int]], grammar: str
    ) -> Iterator[list[Response]]:
        """Decode `prompts` as one batch, yielding each response and dropping its row as soon as it finishes."""
        cache, tokens, mask = self._prefill_shared_prefix(prompts)
        sequences = [
            _Sequence(request, len(prompt), llguidance.LLMatcher(self._grammar_tokenizer, grammar))
            for request, prompt in zip(requests, prompts, strict=True)
        ]
        while sequences:
            positions = (mask.cumsum(dim=1) - 1)[:, -tokens.shape[1] :]
            next_logits = self._compute_next_logits(tokens, cache, attention_mask=mask, position_ids=positions)
            for sequence, logits in zip(sequences, next_logits.float().cpu().numpy(), strict=True):
                sequence.sample(logits, self._settings.temperature)
            is_finished = [
                sequence.matcher.is_stopped() or len(sequence.tokens) >= self._settings.max_tokens
                for sequence in sequences
            ]
            if any(is_finished):
                yield [
                    self._build_response(sequence)
                    for sequence, finished in zip(sequences, is_finished, strict=True)
                    if finished
                ]
                active_indices = torch.tensor(np.flatnonzero(~np.array(is_finished)), device=self._device)
                sequences, mask = [sequences[index] for index in active_indices.tolist()], mask[active_indices]
                cache.batch_select_indices(active_indices)
            tokens = torch.tensor([sequence.tokens[-1:] for sequence in sequences], device=self._device)
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)

    def _compute_next_logits(self, tokens: torch.Tensor, cache: Any, **inputs: torch.Tensor) -> torch.Tensor:
        """Append `tokens` [batch, length] to `cache`, and return the next token's logits [batch, vocabulary]."""
        with disable_cudnn_attention(self._device):
            output = self._model(tokens, logits_to_keep=1, **{self._cache_argument: cache}, **inputs)
        logits: torch.Tensor = output.logits[:, -1]
        return logits

    def _prefill_shared_prefix(self, prompts: list[list[int]]) -> tuple[Any, torch.Tensor, torch.Tensor]:
        """Run the common prefix of `prompts` through the model once.

        Returns its key-value cache, the left-padded suffixes [batch, suffix length], and the attention mask [batch,
        prefix length + suffix length].
        """
        prefixes = np.array([prompt[: min(map(len, prompts)) - 1] for prompt in prompts])
        prefix_length = int((prefixes == prefixes[0]).all(axis=0).cumprod().sum())
        cache = DynamicCache()
        if prefix_length:
            self._compute_next_logits(torch.tensor([prompts[0][:prefix_length]], device=self._device), cache)
            cache.batch_repeat_interleave(len(prompts))
        padding_lengths = [max(map(len, prompts)) - len(prompt) for prompt in prompts]
        tokens = [
            [0] * padding + prompt[prefix_length:] for padding, prompt in zip(padding_lengths, prompts, strict=True)
        ]
        mask = [[1] * prefix_length + [0] * padding + [1] * (len(tokens[0]) - padding) for padding in padding_lengths]
        return cache, torch.tensor(tokens, device=self._device), torch.tensor(mask, device=self._device)

    def _build_response(self, sequence: "_Sequence") -> Response:
        text = self._tokenizer.decode(sequence.tokens, skip_special_tokens=True)
        error = None if sequence.matcher.is_stopped() else TRUNCATED_ERROR
        return Response(sequence.request, text, error, True, sequence.prompt_tokens, len(sequence.tokens))


class _Sequence:
    """The decoding state of one response. It has a separate random generator, so it is independent of its batch."""

    def __init__(self, request: Request, prompt_tokens: int, matcher: llguidance.LLMatcher) -> None:
        self.request = request
        self.prompt_tokens = prompt_tokens
        self.matcher = matcher
        self.tokens: list[int] = []
        self._generator = np.random.default_rng([request.attempt, *request.key.encode()])

    def sample(self, logits: np.ndarray, temperature: float) -> None:
        """Sample and append one token from `logits` [vocabulary], among those that the grammar allows."""
        bits = np.unpackbits(np.frombuffer(self.matcher.compute_bitmask(), np.uint8), bitorder="little")
        allowed = np.flatnonzero(bits[: len(logits)])
        scaled_logits = (logits[allowed] - logits[allowed].max()) / max(temperature, _MIN_TEMPERATURE)
        cumulative_weights = np.exp(scaled_logits).cumsum(dtype=np.float64)
        threshold = self._generator.random() * cumulative_weights[-1]
        self.tokens.append(int(allowed[np.searchsorted(cumulative_weights, threshold, side="right")]))
        self.matcher.consume_token(self.tokens[-1])
