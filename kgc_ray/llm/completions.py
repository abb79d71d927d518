"""Parsing chat completions, including those of reasoning models."""

import re
from typing import Any

from kgc_ray.llm.backend import TRUNCATED_ERROR, Request, Response

_REASONING_BLOCK = re.compile(r"\A.*(?:</think(?:ing)?>|\[/THINK\])|\A\s*(?:<think(?:ing)?>|\[THINK\]).*", re.DOTALL)
_JSON_START = re.compile(r'\s*(?:```\w*\s*)?\{\s*(?:"|\Z)')
_FINISH_ERRORS = {"length": TRUNCATED_ERROR, "content_filter": "the model declined to answer"}


def parse_completion(request: Request, completion: Any) -> tuple[Response, bool]:
    """Return the response to `request` without its reasoning text, and whether reasoning used up the token limit.

    Raises `LookupError`, `TypeError`, `AttributeError` or `ValueError` if `completion` is not a chat completion.
    """
    choice, usage = completion["choices"][0], completion.get("usage") or {}
    message = choice["message"]
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part.get("type") == "text")
    starts_with_json = bool(_JSON_START.match(content))
    # Some chat templates put the opening tag in the prompt, so reasoning text need not begin with one.
    text = content if starts_with_json else _REASONING_BLOCK.sub("", content, count=1)
    has_reasoning = bool(
        not starts_with_json
        or message.get("reasoning_content")
        or message.get("reasoning")
        or (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
    )
    error = _FINISH_ERRORS.get("content_filter" if message.get("refusal") else choice.get("finish_reason"))
    token_counts = (int(usage.get(name) or 0) for name in ("prompt_tokens", "completion_tokens"))
    return Response(request, text, error, True, *token_counts), has_reasoning and error == TRUNCATED_ERROR
