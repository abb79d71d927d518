"""A small graph, and responses for the mock LLM server."""

import json

from aiohttp import web

from tests.helpers import make_graph

GRAPH = make_graph(
    [(f"town{n}", "in", f"land{n % 3}") for n in range(12)] + [("land0", "near", "land1")],
    [("town0", "in", "land1")],
    [("land2", "near", "hidden")],
)
RELATION_COUNT, QUERY_COUNT = 2, 19
PROMPT_COUNT = RELATION_COUNT + QUERY_COUNT


def build_json(**fields):
    """Return a response that is valid for both enrichment prompts, with `fields` replaced."""
    return json.dumps({"answers": ["Paris"], "description": "a city", "phrase": "is in", "inverse": "has"} | fields)


def build_error(message, status=400, headers=None, **fields):
    error = {"message": message, "type": "invalid_request_error"} | fields
    return web.json_response({"error": error}, status=status, headers=headers)
