"""`kgc enrich` against a mock server: caching, limits on calls, retries and server failures."""

import asyncio
import json
from collections import Counter
from functools import partial

import pyarrow.parquet as pq
import pytest
from aiohttp import web

import kgc_ray
from benchmarks.mock_llm_server import MODEL, MockLlmServer, make_completion
from benchmarks.serving import find_free_port
from kgc_ray.errors import InputError, LlmError
from kgc_ray.llm.cache import read_records
from kgc_ray.storage import Directory
from tests.helpers import list_fact_ids, make_graph

TRAIN = [(f"town{n}", "in", f"land{n % 3}") for n in range(12)] + [("land0", "near", "land1")]
GRAPH = make_graph(TRAIN, [("town0", "in", "land1")], [("land2", "near", "hidden")])
RELATION_COUNT = 2
QUERY_COUNT = 12 + 3 + 4


@pytest.fixture
def enrich(server, tmp_path):
    def run(graph=GRAPH, llm=f"openai:{MODEL}", **options):
        return kgc_ray.enrich(graph, tmp_path / "text", llm=llm, **{"llm_url": server.url} | options)

    return run


def has_subject(body, entity):
    return f"Subject: {entity}\n" in body["messages"][0]["content"]


def build_error_response(status, **headers):
    return web.json_response({"error": {"message": "no"}}, status=status, headers=headers)


def test_each_distinct_query_is_requested_once_and_a_rerun_makes_no_call(enrich, server, tmp_path):
    server.delay = 0.02
    report = enrich(settings={"concurrency": 4})
    assert report.complete
    assert len(set(server.prompts)) == server.calls == RELATION_COUNT + QUERY_COUNT
    assert server.max_in_flight == 4
    assert sum("hidden" in prompt for prompt in server.prompts) == 1  # as the subject of its own query
    rows = pq.read_table(tmp_path / "text/descriptions.parquet").to_pylist()
    assert len({(row["entity"], row["relation"], row["asks_for"]) for row in rows}) == QUERY_COUNT
    assert rows[0]["text"].startswith("answer 0, answer 1, answer 2, answer 3, answer 4; description")

    server.key = "a rerun makes no request, so it needs no key"
    rerun = enrich()
    assert (rerun.queries.done, rerun.queries.calls) == (QUERY_COUNT, 0)


def test_new_facts_and_settings_request_only_the_changed_prompts(enrich):
    enrich()
    extended = make_graph(
        TRAIN, list_fact_ids(GRAPH, GRAPH.valid), [*list_fact_ids(GRAPH, GRAPH.test), ("a town", "in", "land0")]
    )
    assert enrich(extended).queries.calls == 1
    assert enrich(settings={"llm.temperature": 0.9}).queries.calls == QUERY_COUNT
    assert enrich(llm=f"openai:{MODEL}-large", relation_llm=f"openai:{MODEL}").relations.calls == 0


def test_edited_phrases_are_kept_and_used(enrich, server, tmp_path):
    enrich()
    table = tmp_path / "text/wording.tsv"
    header, inside, _ = table.read_text().splitlines()
    table.write_text(f"\ufeff{header}\r\n{inside}\r\nnear\tborders on\t'=is bordered by\r\n")
    assert enrich().queries.calls == 4
    assert sum("| =is bordered by | ?" in prompt for prompt in server.prompts) == 2
    enrich(llm=f"openai:{MODEL}-large")
    assert "near\tborders on\t'=is bordered by" in table.read_text()


def test_a_phrases_file_without_the_header_is_not_overwritten(enrich, tmp_path):
    (tmp_path / "text").mkdir()
    (tmp_path / "text/wording.tsv").write_text("in\tlies in\n")
    with pytest.raises(InputError, match="choose another directory"):
        enrich()
    assert (tmp_path / "text/wording.tsv").read_text() == "in\tlies in\n"


def test_a_dry_run_counts_the_calls_and_writes_nothing(enrich, server, tmp_path):
    report = enrich(dry_run=True, llm_url=None)
    assert (report.relations.calls, report.queries.calls) == (RELATION_COUNT, QUERY_COUNT)
    assert server.calls == 0
    assert not (tmp_path / "text").exists()
    enrich()
    assert report.queries.prompt_tokens == pytest.approx(sum(map(len, server.prompts[RELATION_COUNT:])) / 4, rel=0.25)


@pytest.mark.parametrize("max_calls", [0, 1, 7, 20])
def test_max_calls_counts_retries_and_a_rerun_resumes(enrich, server, max_calls):
    server.fault = lambda body: make_completion("not JSON") if body["seed"] == 0 else None
    report = enrich(max_calls=max_calls)
    assert server.calls == max_calls
    assert not report.complete
    assert enrich().complete


@pytest.mark.parametrize(
    "build_invalid",
    [
        partial(make_completion, '{"answers": ["a", "b'),
        partial(make_completion, '{"answers": ["a"], "description": "cut"}', "length"),
        partial(make_completion, '{"answers": [], "description": " "}'),
        partial(make_completion, '{"answers": ["\ud83d'),
        partial(make_completion, None),
    ],
)
def test_an_invalid_response_is_retried_and_then_recorded(enrich, server, tmp_path, build_invalid, logs):
    server.fault = lambda body: (
        build_invalid() if has_subject(body, "town1") or (has_subject(body, "town2") and body["seed"] < 2) else None
    )
    report = enrich()
    assert (report.queries.done, report.queries.failed, report.queries.calls) == (QUERY_COUNT - 1, 1, QUERY_COUNT + 4)
    assert "1 of 19 queries failed" in logs()
    assert sum(record["bad_reply"] is not None for record in read_records(Directory(tmp_path / "text/replies"))) == 5

    server.fault = lambda body: None
    assert enrich().queries.calls == 0
    assert enrich(settings={"attempts": 4}).queries.done == QUERY_COUNT


def test_a_response_wrapped_in_prose_is_used(enrich, server):
    response = json.dumps({"answers": ["x"], "description": "y", "phrase": "p", "inverse": "q"})
    server.fault = lambda body: make_completion(f"Sure:\n```json\n{response}\n```")
    assert enrich().queries.done == QUERY_COUNT


def test_transient_429_and_500_responses_are_retried(enrich, server):
    server.fault = lambda body: (
        build_error_response([429, 500][server.calls % 2], **{"retry-after-ms": "5"}) if server.calls < 7 else None
    )
    assert enrich().queries.done == QUERY_COUNT


@pytest.mark.parametrize(
    "build_failure",
    [partial(build_error_response, 400), partial(build_error_response, 200), partial(web.Response, text="<html>")],
)
def test_a_server_error_fails_one_prompt_which_the_next_run_retries(enrich, server, build_failure):
    server.fault = lambda body: build_failure() if has_subject(body, "town1") else None
    assert enrich().queries.failed == 1
    server.fault = lambda body: None
    assert enrich().queries.calls == 1


def test_rejected_prompts_stop_a_run_only_if_all_are_rejected(enrich, server):
    server.fault = lambda body: build_error_response(400)
    with pytest.raises(LlmError, match="no usable response: Error code: 400"):
        enrich()
    server.fault = lambda body: build_error_response(400) if "Subject: town" in str(body) else None
    assert enrich().queries.failed == enrich().queries.failed == 12


def test_enrich_works_inside_a_running_event_loop(enrich):
    async def cell():
        return enrich()

    assert asyncio.run(cell()).complete


def test_a_run_without_responses_keeps_the_descriptions(enrich, tmp_path):
    enrich()
    assert enrich(settings={"max_tokens": 999}).queries.calls == 0
    expected_phrases = (tmp_path / "text/wording.tsv").read_text()
    enrich(settings={"llm.temperature": 1}, max_calls=0)
    assert (tmp_path / "text/wording.tsv").read_text() == expected_phrases
    assert len(pq.read_table(tmp_path / "text/descriptions.parquet")) == QUERY_COUNT


def test_consecutive_server_errors_stop_the_run_and_keep_its_responses(enrich, server):
    server.fault = lambda body: build_error_response(503) if server.calls > 5 else None
    with pytest.raises(LlmError, match="calls in a row"):
        enrich(settings={"server_retries": 0, "concurrency": 1})
    server.fault = lambda body: None
    assert enrich().queries.calls == RELATION_COUNT + QUERY_COUNT - 5


def test_a_run_with_no_usable_response_is_an_error(enrich, server):
    server.fault = lambda body: make_completion("I cannot write JSON")
    with pytest.raises(LlmError, match="no usable response"):
        enrich()


def test_a_run_stops_early_if_every_response_is_invalid(enrich, server, europe):
    server.fault = lambda body: make_completion("", "length") if "Subject" in str(body) else None
    with pytest.raises(LlmError, match="higher max_tokens"):
        enrich(europe, settings={"concurrency": 4})
    assert server.calls < 700 < 3 * enrich(europe, dry_run=True).queries.prompts


def test_a_stalled_call_times_out_and_the_next_run_retries_it(enrich, server):
    server.should_stall = lambda body: has_subject(body, "town1")
    assert enrich(settings={"timeout": 1, "server_retries": 0}).queries.failed == 1
    server.should_stall = lambda body: False
    assert enrich().queries.calls == 1


def test_a_disconnect_stops_the_run_and_keeps_its_responses(enrich):
    with MockLlmServer() as failing:
        failing.fault = lambda body: failing.disconnect_clients() if failing.calls == 6 else None
        with pytest.raises(LlmError, match="calls in a row"):
            enrich(llm_url=failing.url, settings={"server_retries": 0, "concurrency": 1})
    with MockLlmServer(port=failing.port) as restarted:
        assert enrich(llm_url=restarted.url).queries.calls == RELATION_COUNT + QUERY_COUNT - 5


def test_quota_errors_and_content_filters_are_reported(enrich, server):
    server.fault = lambda body: web.json_response({"error": {"code": "insufficient_quota"}}, status=429)
    with pytest.raises(LlmError, match="no credit"):
        enrich(settings={"server_retries": 0})
    server.fault = lambda body: make_completion(None, "content_filter") if has_subject(body, "town1") else None
    assert enrich().queries.errors == {"the model declined to answer": 1}


def test_a_run_with_many_failures_exits_with_an_error(kgc, server, europe_directory, tmp_path):
    server.fault = lambda body: build_error_response(400) if "Subject: S" in str(body) and server.calls > 30 else None
    outcome = kgc(
        "enrich", europe_directory, "--llm", f"openai:{MODEL}", "--llm-url", server.url, "--out", tmp_path / "t"
    )
    assert outcome.code == 2
    assert "NOT complete" in outcome.out


def test_every_string_and_list_of_a_response_schema_is_bounded(enrich, server):
    bodies = []
    server.fault = bodies.append
    enrich(settings={"explanation": True})
    for body in bodies:
        assert body["max_tokens"] == 256
        for field in body["response_format"]["json_schema"]["schema"]["properties"].values():
            assert "maxLength" in field or ("maxItems" in field and "maxLength" in field["items"])


def test_a_wrong_key_model_or_address_stops_before_any_call(enrich, server, monkeypatch, tmp_path):
    with pytest.raises(LlmError, match="No server answers"):
        enrich(llm_url=f"http://127.0.0.1:{find_free_port()}/v1", workers=2)
    for url in (None, "127.0.0.1:1", "http://127.0.0.1:8000v1", "http://[", "http://me:secret@127.0.0.1/v1"):
        with pytest.raises(LlmError, match="needs its server's address"):
            enrich(llm_url=url)
    with pytest.raises(LlmError, match=f"It has: {MODEL}"):
        enrich(llm="openai:other")
    with pytest.raises(LlmError, match="--llm-url"):
        enrich(llm_url=server.url.removesuffix("/v1"))
    server.key = "the right key"
    monkeypatch.setenv("OPENAI_API_KEY", "a wrong key")
    with pytest.raises(LlmError, match="Check OPENAI_API_KEY") as raised:
        enrich()
    assert "a wrong key" not in str(raised.value)
    assert server.calls == 0

    monkeypatch.setenv("OPENAI_API_KEY", server.key)
    assert enrich().complete
    directory = Directory(tmp_path)
    assert not any(server.key.encode() in directory.read_bytes(name) for name in directory.list_files())


def test_a_truncated_cache_line_costs_one_call(enrich, server, tmp_path):
    enrich()
    largest = max((tmp_path / "text/replies").rglob("*.jsonl"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-20])
    assert enrich().complete
    assert Counter(Counter(server.prompts).values()) == {1: RELATION_COUNT + QUERY_COUNT - 1, 2: 1}


def test_a_larger_query_share_includes_the_smaller(enrich, europe):
    small, large = (enrich(europe, settings={"query_share": fraction}).queries for fraction in (0.1, 0.3))
    assert 0 < small.done == large.done - large.calls
    assert large.done == pytest.approx(0.3 * enrich(europe, dry_run=True).queries.prompts, rel=0.3)
