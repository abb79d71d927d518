"""The routes under /v1/review, through two replicas that share a model directory."""

import csv
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import kgc_ray
from benchmarks.serving import wait_until
from kgc_ray.inference.review import Decision, ReviewStore
from kgc_ray.storage import Directory
from tests.serve.explorer.graphs import get_time
from tests.serve.explorer.helpers import write_facts

DECISIONS = "/v1/review/decisions"


@pytest.fixture
def model(extended_model, tmp_path):
    return shutil.copytree(extended_model, tmp_path / "model")


@pytest.fixture(scope="module")
def time(extended_model):
    return get_time(extended_model)


def fetch_suggestions(client):
    wait_until(lambda: client.get("/v1/review/suggestions").json()["ready"])
    return [(fact["head"], fact["tail"]) for fact in client.get("/v1/review/suggestions").json()["facts"]]


def test_conflict_is_detected_across_replicas_and_directions(make_client, model, time):
    first, second = make_client(model), make_client(model)
    fact = {"head": "member50", "relation": "knows", "tail": "member51", "time": time}
    reverse = fact | {"head": "member51", "tail": "member50"}
    stored = first.post(DECISIONS, json=fact | {"verdict": "accepted", "expected_revision": "", "reviewer": "a"})
    decision = stored.json()["decision"]
    conflict = second.post(DECISIONS, json=reverse | {"verdict": "rejected", "expected_revision": ""})
    assert (conflict.status_code, conflict.json()["decision"]) == (409, decision)
    assert second.post(f"{DECISIONS}/lookup", json={"facts": [reverse]}).json()["decisions"] == [decision]
    rows = csv.DictReader(second.get("/v1/review/accepted.csv").text.splitlines())
    assert [(row["head"], row["tail"]) for row in rows] == [("member50", "member51"), ("member51", "member50")]

    replacement = reverse | {"verdict": "rejected", "expected_revision": decision["revision"]}
    assert second.post(DECISIONS, json=replacement).json()["counts"] == {"rejected": 1}
    assert [item.verdict for item in ReviewStore(Directory(model)).decisions] == ["rejected"]
    assert first.post(DECISIONS, json=replacement | {"verdict": "undecided"}).status_code == 409
    # A client that sends no revision replaces whatever is stored.
    assert first.post(DECISIONS, json=fact | {"verdict": "undecided"}).json()["latest"] == []


def test_exactly_one_of_several_simultaneous_writers_succeeds(tmp_path, monkeypatch):
    stores = [ReviewStore(Directory(tmp_path / "model")) for _ in range(4)]
    barrier, write_json, waited = threading.Barrier(len(stores)), Directory.write_json, threading.local()

    def write_after_all_have_compared(directory, name, value):
        if not vars(waited):
            waited.is_done = True
            barrier.wait(60)
        write_json(directory, name, value)

    def record_decision(index):
        names = dict.fromkeys(("head", "relation", "tail", "head_name", "relation_name", "tail_name"), "x")
        decision = Decision(**names, verdict="accepted")
        return stores[index].decision_log.compare_and_append(decision, [decision.key], "", str(index))

    monkeypatch.setattr(Directory, "write_json", write_after_all_have_compared)
    with ThreadPoolExecutor(len(stores)) as pool:
        results = list(pool.map(record_decision, range(len(stores))))
    [entry] = ReviewStore(Directory(tmp_path / "model")).decision_log.entries.values()
    assert results == [str(index) == entry.reviewer for index in range(len(stores))]


def test_acceptance_cannot_be_withdrawn_once_an_update_is_published(make_client, model, time, monkeypatch):
    client = make_client(model)
    fact = {"head": "twin2", "relation": "visited", "tail": "Hub", "time": time}
    client.post(DECISIONS, json=fact | {"verdict": "accepted"})
    with monkeypatch.context() as patch:
        patch.setattr(client.service, "_reload_if_changed", lambda: None)
        kgc_ray.update(model, [[value for value in fact.values() if value]], model, force=True)
        assert client.post(DECISIONS, json=fact | {"verdict": "undecided"}).status_code in (409, 503)
    wait_until(lambda: client.service.loaded_model.is_current())
    for verdict in ("undecided", "rejected"):
        response = client.post(DECISIONS, json=fact | {"verdict": verdict})
        assert (response.status_code, response.json()["decision"]["applied"]) == (409, True)


def test_new_model_is_adopted_whatever_the_suggestions_file_holds(make_client, model, time, tmp_path):
    path = tmp_path / "facts.tsv"
    kgc_ray.update(model, [("Newtown", "visited", "Hub", time)[: 4 if time else 3]], tmp_path / "served")
    facts = [("Newtown", "visited", "twin1"), ("twin2", "visited", "Hub")]
    client = make_client(tmp_path / "served", suggestions=write_facts(path, facts, time))
    assert sorted(fetch_suggestions(client)) == [("Newtown", "twin1"), ("twin2", "Hub")]
    decided = {"head": "Newtown", "relation": "visited", "tail": "member00", "time": time}
    client.post(DECISIONS, json=decided | {"verdict": "rejected"})

    def publish_model(tail):
        fact = ("member69", "visited", tail, time)[: 4 if time else 3]
        kgc_ray.update(model, [fact], tmp_path / "served", force=True, discard_updates=True)
        wait_until(lambda: client.service.loaded_model.is_current())

    publish_model("twin1")  # which lacks Newtown
    assert fetch_suggestions(client) == [("twin2", "Hub")]
    assert client.post(DECISIONS, json=decided | {"verdict": "undecided"}).json()["rejected"] == 0
    path.unlink()
    publish_model("twin2")
    assert len(fetch_suggestions(client)) > 1
