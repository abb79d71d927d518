"""The HTTP API, through an in-process client."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

import kgc_ray
from benchmarks.serving import wait_until
from kgc_ray.errors import LlmError
from kgc_ray.serve.metrics import Metrics
from tests.helpers import assert_same_answers, write_tsv

QUERY = {"head": "Lisbon", "relation": "part of"}
QUERIES = [
    QUERY | {"top": 3, "include_known": True},
    {"tail": {"name": "Gaul", "description": "an old region"}, "relation": "part_of"},
    {"tail": "Spain", "relation": "part of", "context": "train", "candidates": ["Madrid", "Lisbon"]},
]
FACT = {"head": "Lisbon", "relation": "part of", "tail": "Spain"}


@pytest.fixture
def client(make_client, model_copy):
    return make_client(model_copy)


@pytest.mark.parametrize("fixture_name", ["fused_directory", "model_directory", "cosign_directory"])
def test_served_answers_equal_offline_ones(fixture_name, make_client, request):
    directory = request.getfixturevalue(fixture_name)
    client, ranker = make_client(directory), kgc_ray.load_model(directory)
    batch_predictions = client.post("/v1/predict/batch", json={"queries": QUERIES}).json()["predictions"]
    for query, in_batch in zip(QUERIES, batch_predictions, strict=True):
        assert client.post("/v1/predict", json=query).json() == ranker.predict(**query).model_dump()
        assert_same_answers(in_batch, ranker.predict(**query).model_dump())
    assert client.post("/v1/score", json={"facts": [FACT]}).json()["facts"] == [ranker.score([FACT])[0].model_dump()]
    missing = client.get("/v1/entity/missing", params={"id": "Lisbon", "top": 2}).json()["facts"]
    assert ["Lisbon" in (fact["head_name"], fact["tail_name"]) and not fact["known"] for fact in missing] == [True] * 2


def test_invalid_request_names_its_field(client):
    for route, body, prefix in [
        ("predict", QUERY | {"head": "Lisbn"}, "head: No entity"),
        ("predict", QUERY | {"head": "x" * 5_000}, "body.head"),
        ("predict", QUERY | {"relation": "near"}, "relation: "),
        ("predict", QUERY | {"tail": "Spain"}, "body: give either a head or a tail"),
        ("predict", QUERY | {"top": 10**6}, "body.top"),
        ("predict", QUERY | {"time": "soon"}, "time: "),
        ("predict", QUERY | {"types": ["planet"]}, "types: "),
        ("predict", QUERY | {"candidates": ["Mars"]}, "candidates: "),
        ("predict", QUERY | {"topp": 1}, "body.topp"),
        ("predict/batch", {"queries": [QUERY, QUERY | {"head": "Lisbn"}]}, "queries.1.head: "),
        ("predict/batch", {"queries": [QUERY] * 257}, "body.queries"),
        ("predict/batch", {"queries": [QUERY | {"top": 1_000}] * 11}, "body: the sum of top"),
        ("score", {"facts": [FACT | {"tail": "Mars"}]}, "facts.0.tail: "),
        ("score", {"facts": [FACT], "evidence_relations": ["near"]}, "evidence_relations: "),
        ("predict/relations", {"head": "Lisbon", "tail": "Mars"}, "tail: "),
        ("review/findings/decisions", FACT | {"action": "replace"}, "body: action=replace requires"),
        ("review/duplicates/decisions", {"first": "Spain", "second": "Spain", "action": "merge"}, "body: first and"),
        ("review/decisions", FACT | {"verdict": "maybe"}, "body.verdict"),
    ]:
        response = client.post(f"/v1/{route}", json=body)
        assert (response.status_code, response.json()["detail"][: len(prefix)]) == (422, prefix)
    assert "Lisbon" in client.post("/v1/predict", json=QUERY | {"head": "Lisbn"}).text


def test_malformed_or_oversized_body_is_a_client_error(client):
    headers = {"Content-Type": "application/json"}
    for body in (
        rb'{"head": "\ud83d", "relation": "r"}',
        rb'{"\ud83d": 1}',
        b'{"top": NaN}',
        b"\xff",
        b"[" * 9_999,
        b"",
    ):
        assert client.post("/v1/predict", content=body, headers=headers).status_code in (400, 422)
    for body in (b" " * 2**21, (b" " * 2**16 for _ in range(32))):
        assert client.post("/v1/predict", content=body, headers=headers).status_code == 413


def test_unknown_hosts_and_cross_origin_requests_are_rejected(make_client, fused_directory):
    client = make_client(fused_directory, allowed_hosts=["graph.test"])
    for headers, status in [
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "graph.test", "Origin": "https://graph.test"}, 200),
        ({"Host": "other.test"}, 400),
        ({"Host": "127.0.0.1.other.test"}, 400),
        ({"Origin": "http://other.test"}, 403),
        ({"Origin": "http://127.0.0.1:9999"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
    ]:
        assert client.get("/v1/relations", headers=headers).status_code == status, headers
    assert client.get("/", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 200  # a shared link
    # The test client opens no socket: its address only says where the request seems to have arrived.
    assert client.get("http://192.0.2.1/v1/relations", headers={"Host": "localhost"}).status_code == 403


def test_token_is_required_on_every_route_with_graph_data(make_client, fused_directory):
    client = make_client(fused_directory, "secret")
    valid_headers = {"Authorization": "Bearer secret"}
    paths = client.get("/openapi.json").json()["paths"]
    assert len(paths) > 10
    for path, methods in paths.items():
        for method in methods:
            for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer é".encode()}):
                assert (client.request(method, path, headers=headers).status_code == 401) == (path != "/healthz")
    assert client.post("/v1/predict", json=QUERY, headers=valid_headers).status_code == 200
    assert client.get("/v1/model", headers=valid_headers | {"Host": "192.0.2.1:8000"}).status_code == 200
    assert client.get("/v1/model", headers=valid_headers | {"Host": "other.test"}).status_code == 400


def test_pending_queries_are_batched_with_isolated_errors_and_a_bounded_queue(make_client, fused_directory):
    client = make_client(fused_directory, queue=4)
    release_event = threading.Event()
    batch_sizes = []
    batcher, ranker = client.service.batcher, client.service.loaded_model.ranker
    predict_resolved = ranker.predict_resolved

    def fail_on_top_7(queries):
        batch_sizes.append(len(queries))
        if any(query.request.top == 7 for query in queries):
            raise LlmError("The LLM is unreachable.")
        return predict_resolved(queries)

    ranker.predict_resolved = fail_on_top_7
    batcher.executor.submit(release_event.wait, 60)
    with ThreadPoolExecutor(4) as pool:
        responses = [pool.submit(client.post, "/v1/predict", json=QUERY | {"top": top}) for top in (5, 6, 7, 8)]
        wait_until(lambda: len(batcher._pending) == 4)
        overflow_response = client.post("/v1/predict", json=QUERY)
        assert client.get("/healthz").status_code == 200
        release_event.set()
    assert (overflow_response.status_code, overflow_response.headers["Retry-After"]) == (503, "1")
    assert [response.result().status_code for response in responses] == [200, 200, 503, 200]
    assert batch_sizes[0] == 4
    assert client.post("/v1/predict", json=QUERY).status_code == 200


def test_search_and_known_facts(client):
    def search_names(text):
        return [entity["name"] for entity in client.get("/v1/entities", params={"q": text}).json()]

    assert search_names("lisb")[0] == search_names("LÍSBON")[0] == search_names("Lisbn")[0] == "Lisbon"
    assert search_names("spain")[0] == "Spain"
    lisbon = client.get("/v1/entity", params={"id": "Lisbon"}).json()
    assert search_names(lisbon["id"])[0] == "Lisbon"
    assert sum(group["count"] for group in lisbon["known"]) == lisbon["facts"]
    [parts] = [group for group in lisbon["known"] if group["relation"] == "part_of" and group["is_head"]]
    assert [other["name"] for other in parts["others"]] == ["Portugal"]
    assert sum(r["facts"] for r in client.get("/v1/relations").json()) == client.get("/v1/model").json()["facts"]


def fetch_suggestions(client):
    wait_until(lambda: client.get("/v1/review/suggestions").json()["ready"])
    return [{end: f[end] for end in FACT} for f in client.get("/v1/review/suggestions").json()["facts"]]


def test_rejected_fact_is_never_suggested_again(client, make_client, model_copy, tmp_path):
    rejected, accepted, withdrawn = fetch_suggestions(client)[:3]
    for fact, verdict in (
        (rejected, "rejected"),
        (accepted, "accepted"),
        (withdrawn, "rejected"),
        (withdrawn, "undecided"),
    ):
        review = client.post("/v1/review/decisions", json=fact | {"verdict": verdict}).json()
    assert (review["accepted"], review["rejected"]) == (1, 1)
    for replica in (client, make_client(model_copy)):
        suggestions = fetch_suggestions(replica)
        assert [fact in suggestions for fact in (rejected, accepted, withdrawn)] == [False, False, True]

    (tmp_path / "accepted.csv").write_bytes(client.get("/v1/review/accepted.csv").content)
    kgc_ray.update(model_copy, tmp_path / "accepted.csv", tmp_path / "next")
    assert kgc_ray.load_model(tmp_path / "next").score([accepted])[0].known
    for ranker in (
        client.service.loaded_model.ranker,
        kgc_ray.load_model(model_copy),
        kgc_ray.load_model(tmp_path / "next"),
    ):
        assert (*rejected.values(), None) not in [fact.key for fact in ranker.discover(20, max_queries=300)]
        for query_end, answer_end in (("head", "tail"), ("tail", "head")):
            query = {
                query_end: rejected[query_end],
                "relation": rejected["relation"],
                "top": 1_000,
                "include_known": True,
            }
            assert rejected[answer_end] not in [answer.id for answer in ranker.predict(**query).answers]
            assert rejected[answer_end] in [answer.id for answer in ranker.predict(**query, context="train").answers]


def test_suggestions_from_a_file_can_be_exhausted(make_client, model_copy, tmp_path):
    rows = [("Lisbon", "part of", country) for country in ("Spain", "Portugal", "France")]
    client = make_client(model_copy, suggestions=str(write_tsv(tmp_path / "facts.tsv", rows)))
    suggestions = fetch_suggestions(client)
    assert len(suggestions) == 2
    for fact in suggestions:
        client.post("/v1/review/decisions", json=fact | {"verdict": "rejected"})
    assert fetch_suggestions(client) == []
    client.post("/v1/review/decisions", json=suggestions[0] | {"verdict": "undecided"})
    assert fetch_suggestions(client) == suggestions[:1]


def test_damaged_new_model_leaves_the_old_one_serving(client, model_copy, logs):
    before = client.post("/v1/predict", json=QUERY).json()
    (model_copy / "manifest.json").write_text("{")
    wait_until(lambda: "Still serving" in logs())
    assert client.post("/v1/predict", json=QUERY).json() == before
    assert 'kgc_failed_loads_total{replica="0"} 1' in client.get("/metrics").text


def test_metrics_cover_every_replica(client):
    snapshots = {}
    first, second = (Metrics(name, lambda name, text: snapshots.update({name: text}) or snapshots) for name in "ab")
    second.request_count.labels("/v1/predict", 200).inc(3)
    second.publish_snapshot()
    families = {family.name: family for family in text_string_to_metric_families(first.render_all_replicas().decode())}
    assert [(s.labels["replica"], s.value) for s in families["kgc_requests"].samples] == [("b", 3)]
    client.post("/v1/predict", json=QUERY)
    assert 'kgc_requests_total{replica="0",route="/v1/predict",status="200"} 1' in client.get("/metrics").text
