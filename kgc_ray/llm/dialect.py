"""The request parameters that a server accepts, learned from its error responses."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from kgc_ray.progress import log

# Tokens allowed for reasoning on top of `max_tokens`. Each truncated reasoning response moves to the next value.
_REASONING_TOKEN_STEPS = (0, 4_096, 16_384)
_RESPONSE_FORMATS = ("json_schema", "json_object", None)  # in order of preference
_OPTIONAL_PARAMETERS = ("temperature", "seed")
_SCHEMA_BOUNDS = frozenset({"minLength", "maxLength", "minItems", "maxItems", "minimum", "maximum"})
_MAX_PHRASE_DISTANCE = 60  # characters between a parameter's name and the phrase that rejects it
_UNSUPPORTED = (
    r"unsupported|not support|unrecognized|unknown|not permitted|not allowed|unavailable|deprecated|must be one of"
    r"|enabled only|invalid (?:schema|parameter|temperature)"
)
_TOKEN_LIMIT_REACHED = re.compile(r"output limit was reached|higher max_tokens", re.IGNORECASE)
_TOKEN_LIMIT_TOO_LARGE = re.compile(
    r"max_\w*tokens.{0,60}(?:too large|exceed|at most|less than|<=|range)|context (?:length|size|window)", re.IGNORECASE
)


@dataclass
class Dialect:
    """How to write requests for one model on one server. Every change is one-way, so adaptation terminates."""

    is_probed: bool = False  # a request has finished without being resent
    sends_api_key_header: bool = False
    token_limit_name: str = "max_tokens"
    has_token_limit: bool = True
    reasoning_tokens: int = 0
    response_format: str | None = _RESPONSE_FORMATS[0]
    omitted_parameters: set[str] = field(default_factory=set)
    omitted_keywords: set[str] = field(default_factory=set)

    def build_parameters(
        self, schema: dict[str, Any], temperature: float, max_tokens: int, seed: int
    ) -> dict[str, Any]:
        """Return a chat completion request's parameters other than `model` and `messages`. `schema` is not modified."""
        parameters: dict[str, Any] = {"temperature": temperature, "seed": seed}
        if self.has_token_limit:
            parameters[self.token_limit_name] = max_tokens + self.reasoning_tokens
        if self.response_format:
            parameters["response_format"] = {"type": self.response_format}
        if self.response_format == "json_schema":
            accepted_schema = _remove_keywords(schema, self.omitted_keywords)
            parameters["response_format"]["json_schema"] = {"name": "reply", "strict": True, "schema": accepted_schema}
        return {name: value for name, value in parameters.items() if name not in self.omitted_parameters}

    def adapt_to_rejection(self, message: str, schema: dict[str, Any]) -> None:
        """Change what `message`, the body of a 400 or 422 response to a request with `schema`, rejects, if anything."""
        sent_keywords = {word for word in _SCHEMA_BOUNDS - self.omitted_keywords if f'"{word}"' in json.dumps(schema)}
        keywords = {word for word in sent_keywords if _is_rejected(word, message)}
        parameters = {name for name in _OPTIONAL_PARAMETERS if _is_rejected(name, message)} - self.omitted_parameters
        if _TOKEN_LIMIT_REACHED.search(message):
            self.raise_token_limit()
        elif self.token_limit_name == "max_tokens" and _is_rejected("max_tokens", message):
            self.token_limit_name = "max_completion_tokens"
        elif self.reasoning_tokens and _TOKEN_LIMIT_TOO_LARGE.search(message):
            self.has_token_limit = False  # the server's limit is below the requested one, and applies by default
        elif keywords:
            self.omitted_keywords |= keywords
        elif parameters:
            self.omitted_parameters |= parameters
            log.info(f"The server rejects {' and '.join(sorted(parameters))}; requests now use its default.")
        elif self.response_format and _is_rejected("response_format|json_schema|json_object|schema", message):
            self._relax_response_format(sent_keywords)

    def raise_token_limit(self) -> None:
        """Allow more reasoning tokens, unless the last step has been reached."""
        if self.has_token_limit and self.reasoning_tokens < _REASONING_TOKEN_STEPS[-1]:
            self.reasoning_tokens = next(step for step in _REASONING_TOKEN_STEPS if step > self.reasoning_tokens)
            log.info(f"The model reasons first; requests now allow max_tokens + {self.reasoning_tokens:,} tokens.")

    def _relax_response_format(self, sent_keywords: set[str]) -> None:
        if self.response_format == "json_schema" and sent_keywords:
            self.omitted_keywords |= sent_keywords
            return
        log.info(f"The server rejects response_format={self.response_format}; responses are still validated.")
        self.response_format = _RESPONSE_FORMATS[_RESPONSE_FORMATS.index(self.response_format) + 1]


def _is_rejected(name_pattern: str, message: str) -> bool:
    name, gap = rf"\b(?:{name_pattern})\b", f".{{0,{_MAX_PHRASE_DISTANCE}}}"
    return bool(re.search(f"{name}{gap}(?:{_UNSUPPORTED})|(?:{_UNSUPPORTED}){gap}{name}", message, re.IGNORECASE))


def _remove_keywords(schema: Any, keywords: set[str]) -> Any:
    if not isinstance(schema, dict):
        return schema
    return {name: _remove_keywords(value, keywords) for name, value in schema.items() if name not in keywords}
