"""A response with no words is invalid, wherever it is found."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import ValidationError

from benchmarks.mock_llm_server import make_completion
from kgc_ray.models.cosign.prompts import TeacherPrompts
from kgc_ray.models.kermit.prompts import AnswerDescription, ExplainedAnswerDescription, RelationPhrases
from kgc_ray.pipeline.enrichment_directory import EnrichmentDirectory
from kgc_ray.storage import Directory
from tests.llm.mock_responses import QUERY_COUNT, build_json

PASSAGE = TeacherPrompts(None, None, None, None, passage_tokens=10).response_type
TEXT_FIELDS = [
    (RelationPhrases, "phrase"),
    (RelationPhrases, "inverse"),
    (AnswerDescription, "answers"),
    (AnswerDescription, "description"),
    (ExplainedAnswerDescription, "explanation"),
    (PASSAGE, "passage"),
]


@pytest.mark.parametrize(("response_type", "field"), TEXT_FIELDS)
def test_every_text_field_needs_a_letter_or_digit(response_type, field):
    def validate_text(text):
        fields = {"explanation": "why", "passage": "so", field: [text, ","] if field == "answers" else text}
        return response_type.model_validate_json(build_json(**fields))

    for text in (",", ":", "。、", "…", "_ -", "\u200b"):
        with pytest.raises(ValidationError, match=f"{field}: has no words"):
            validate_text(text)
    for text in ("1984", "東京", "القاهرة", "दिल्ली", "C++"):
        assert text in getattr(validate_text(text), field)


def test_wordless_responses_are_retried_and_leave_the_run_incomplete(enrich, server):
    wordless = build_json(answers=[",", ","], description=":")
    server.fault = lambda body: make_completion(wordless) if "Subject: town" in str(body) else None
    report = enrich()
    assert not report.complete
    assert (report.queries.errors, report.queries.calls) == ({"answers: has no words": 12}, QUERY_COUNT + 2 * 12)


def test_a_cached_wordless_response_is_requested_again_once(enrich, tmp_path):
    enrich()
    expected = (tmp_path / "text/descriptions.parquet").read_bytes()
    path = max((tmp_path / "text/replies").rglob("*.jsonl"), key=lambda path: path.stat().st_size)
    wordless = {"value": json.dumps({"answers": [",", ","], "description": "a city"})}
    path.write_text("".join(json.dumps(json.loads(line) | wordless) + "\n" for line in path.read_text().splitlines()))
    assert enrich(dry_run=True).queries.calls == enrich().queries.calls == QUERY_COUNT
    assert enrich().queries.calls == 0
    assert (tmp_path / "text/descriptions.parquet").read_bytes() == expected


def test_wordless_text_in_a_finished_directory_is_not_trained_on(enrich, tmp_path, logs):
    enrich()
    directory = EnrichmentDirectory(Directory(tmp_path / "text"))
    expected = ["1984; 小説", "!!!, Blur; a band", "a; b; c", "written by the user"]
    texts = [*expected, ",; :", ",; a city", "Paris; :", ":", None]
    table = pq.read_table(tmp_path / "text/descriptions.parquet").slice(0, len(texts))
    directory.write_descriptions(table.set_column(3, "text", pa.array(texts)))
    directory.write_report(directory.report, {"in": (":", "has"), "near": ("is near", "is near")})
    directory.write_phrases({"in": (":", "has"), "near": ("<", ">")})

    enrichment = EnrichmentDirectory(Directory(tmp_path / "text")).read()
    assert enrichment.predicted_texts["text"].to_pylist() == expected
    assert [tuple(row.values()) for row in enrichment.relation_phrases.to_pylist()] == [
        ("in", "", "has"),
        ("near", "<", ">"),
    ]
    assert "5 of 9 descriptions" in logs()
    enrich()
    assert "in\tphrase " in (tmp_path / "text/wording.tsv").read_text()
    assert "near\t<\t>" in (tmp_path / "text/wording.tsv").read_text()
