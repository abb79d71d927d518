"""Cache keys hash the prompt and the response schema. A change to either orphans every cached response."""

import numpy as np
import pytest

from kgc_ray.llm.cache import CacheKeyBuilder
from kgc_ray.llm.settings import LlmConfig, LlmSettings
from kgc_ray.models.cosign.prompts import TeacherPrompts, _create_scores_model
from kgc_ray.models.kermit.prompts import (
    AnswerDescription,
    ExplainedAnswerDescription,
    FewShotExamples,
    RelationPhrasePrompts,
    RelationPhrases,
)
from tests.helpers import make_graph

PASSAGE = TeacherPrompts(None, None, None, None, passage_tokens=10).response_type
LLM = LlmConfig.parse("openai:model", "http://127.0.0.1:8000/v1", LlmSettings())


def build_string_schema(max_length):
    return {"type": "string", "minLength": 1, "maxLength": max_length}


ANSWERS = {"type": "array", "items": build_string_schema(60), "minItems": 5, "maxItems": 5}
SCORES = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 9}, "minItems": 3, "maxItems": 3}
PREDICTED = {"answers": ANSWERS, "description": build_string_schema(200)}


@pytest.mark.parametrize(
    ("response_type", "properties", "expected_key"),
    [
        (
            RelationPhrases,
            {"phrase": build_string_schema(80), "inverse": build_string_schema(80)},
            "06862ee99acc021a4ac846c268ac0c96",
        ),
        (AnswerDescription, PREDICTED, "fe06b1be52469884649615be4440a96d"),
        (
            ExplainedAnswerDescription,
            PREDICTED | {"explanation": build_string_schema(300)},
            "3027b346af2af5de0b0ebda1e0d118e6",
        ),
        (PASSAGE, {"passage": build_string_schema(40)}, "52c281dd639de1ebb476789771ed6e71"),
        (_create_scores_model(3), {"scores": SCORES}, "dca3c14aa117755f37b3d51902b76bb3"),
    ],
)
def test_response_schemas_and_cache_keys_are_pinned(response_type, properties, expected_key):
    schema = response_type.model_json_schema()
    expected = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    assert schema == expected
    assert CacheKeyBuilder(LLM, schema)("prompt") == expected_key


def test_the_cache_key_of_a_relation_prompt_is_pinned():
    prompts = RelationPhrasePrompts(FewShotExamples(make_graph([("a", "in", "b")]).train, 5), np.array([0]))
    assert CacheKeyBuilder(LLM, RelationPhrases.model_json_schema())(prompts[0]) == "2e5577ea644767c1eb55101fa11e7a58"
