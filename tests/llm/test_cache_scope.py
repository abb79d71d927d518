"""Each server has its own cached responses, and caches that name no server still hit."""

import json
import pickle
import shutil

import numpy as np
import pytest

from benchmarks.mock_llm_server import MODEL, MockLlmServer, make_completion
from benchmarks.serving import find_free_port
from kgc_ray.errors import LlmError
from kgc_ray.llm.endpoint import Endpoint
from kgc_ray.llm.online_client import OnlineLlmClient
from kgc_ray.llm.settings import LlmConfig, LlmSettings
from kgc_ray.models.kermit.prompts import FewShotExamples, RelationPhrasePrompts
from kgc_ray.storage import Directory
from tests.llm.mock_responses import GRAPH, PROMPT_COUNT, QUERY_COUNT, build_error, build_json


@pytest.fixture
def other_server():
    with MockLlmServer() as running:
        running.fault = lambda body: make_completion(build_json())
        yield running


def remove_scopes(cache_directory):
    """Convert a cache to the layout of `tests/stored/format-1.zip`, which names no server."""
    for scope in list(cache_directory.glob("server-*")):
        for run_directory in [path for path in scope.iterdir() if path.is_dir()]:
            run_directory.rename(cache_directory / run_directory.name)
        shutil.rmtree(scope)


def read_files(directory):
    return {name: (directory / name).read_bytes() for name in Directory(directory).list_files()}


def test_two_servers_with_one_model_name_share_nothing(enrich, server, other_server, tmp_path):
    enrich()
    expected = (tmp_path / "text/descriptions.parquet").read_bytes()
    assert enrich(llm_url=None, dry_run=True).queries.done == QUERY_COUNT
    enrich(llm_url=other_server.url)
    assert (tmp_path / "text/descriptions.parquet").read_bytes() != expected
    enrich(llm_url=f"http://LOCALHOST:{server.port}/v1/")
    assert (tmp_path / "text/descriptions.parquet").read_bytes() == expected
    assert server.calls == other_server.calls == PROMPT_COUNT
    assert enrich(f"hf:{MODEL}", dry_run=True).queries.done == 0
    with pytest.raises(LlmError, match="from 2 servers"):
        enrich(llm_url=None, dry_run=True)


def test_unscoped_records_belong_to_the_first_server_that_answers(enrich, server, other_server, tmp_path):
    enrich()
    remove_scopes(tmp_path / "text/replies")
    expected_files = read_files(tmp_path / "text")
    assert enrich(llm_url=other_server.url, dry_run=True).queries.done == QUERY_COUNT
    assert read_files(tmp_path / "text") == expected_files
    for mistyped_url in (f"http://127.0.0.1:{find_free_port()}/v1", server.url.removesuffix("/v1"), None):
        assert enrich(llm_url=mistyped_url).complete

    assert enrich().queries.calls == 0
    enrich(llm_url=other_server.url)
    assert enrich().queries.calls == 0
    assert server.calls == other_server.calls == PROMPT_COUNT


def test_local_back_ends_share_their_responses(enrich, tmp_path):
    enrich()
    remove_scopes(tmp_path / "text/replies")
    assert enrich(f"vllm:{MODEL}", llm_url=None).complete
    assert enrich(f"hf:{MODEL}", llm_url=None, dry_run=True).queries.done == QUERY_COUNT
    assert enrich(dry_run=True).queries.done == 0


def test_unscoped_truncations_use_up_no_attempt(enrich, server, tmp_path):
    server.fault = lambda body: make_completion("", "length")
    with pytest.raises(LlmError, match="no usable response"):
        enrich()
    remove_scopes(tmp_path / "text/replies")
    server.fault = lambda body: None
    assert enrich().complete


def test_renaming_the_logged_directory_follows_a_moved_server(enrich, other_server, tmp_path, logs):
    enrich()
    enrich(llm_url=other_server.url, dry_run=True)
    (scope,) = (tmp_path / "text/replies").glob("server-*")
    scope.rename(scope.with_name(logs().rpartition("rename the directory to ")[2].partition(".")[0]))
    assert enrich(llm_url=other_server.url).complete
    assert other_server.calls == 0


def test_a_secret_in_the_url_is_neither_stored_nor_part_of_the_identity(enrich, server, tmp_path, logs):
    server.fault = lambda body: build_error("Bad: first-secret") if "Subject: town1\\n" in str(body) else None
    report = enrich(llm_url=f"{server.url}?sig=first-secret")
    assert report.queries.failed == 1
    assert "first-secret" not in str(read_files(tmp_path)) + logs() + json.dumps(report.queries.errors)
    assert enrich(llm_url=f"{server.url}?sig=second-secret").queries.calls == 1


def test_server_identity():
    def count_identities(*urls):
        return len({Endpoint.from_url(url).identity for url in urls})

    assert (
        count_identities("http://a.invalid/v1", "https://A.invalid:443/v1/", "https://a.invalid/v1?api-version=1") == 1
    )
    assert count_identities("http://localhost:1/v1", "http://127.0.0.1:1/v1", "http://[::1]:1/v1") == 1
    paths = (":1/v1", ":2/v1", "/deployments/a", "/deployments/b", "/v1?route=a", "/v1?route=b")
    assert count_identities(*(f"https://a.invalid{path}" for path in paths)) == len(paths)


def test_the_online_client_s_cache_is_scoped_too(server, other_server, tmp_path):
    def request_phrases(url):
        client = OnlineLlmClient(LlmConfig.parse(f"openai:{MODEL}", url, LlmSettings()), Directory(tmp_path))
        return pickle.loads(pickle.dumps(client))(RelationPhrasePrompts(FewShotExamples(GRAPH.train, 5), np.array([0])))

    expected = request_phrases(server.url)
    assert request_phrases(other_server.url) != expected
    assert request_phrases(server.url) == expected
    assert server.calls == other_server.calls == 1
