"""`kgc mcp`, through the SDK's client."""

import json
import logging
import os
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import pytest
from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters

import kgc_ray
from benchmarks.serving import wait_until
from kgc_ray.inference.review import Decision, ReviewStore
from kgc_ray.storage import Directory
from tests.helpers import CHECKOUT, list_fact_ids
from tests.serve.clients import FACT, QUERY

# Runs `kgc` with a model loader that prints, both through Python and directly to the file descriptor.
NOISY_COMMAND = """
import os
from kgc_ray.cli.main import main
from kgc_ray.inference.ranker import Ranker
Ranker.warm_up = lambda self: (print("stray text"), os.write(1, b"stray bytes"))
main()
"""


class Agent:
    """A synchronous wrapper of the SDK's client."""

    def __init__(self, portal, client):
        self.list_tools = lambda: portal.call(client.list_tools).tools
        self._call_tool = partial(portal.call, client.call_tool)

    def call(self, tool, **arguments):
        result = self._call_tool(tool, arguments)
        assert not result.is_error, result.content
        assert json.loads(result.content[0].text) == result.structured_content
        return result.structured_content

    def get_error(self, tool, **arguments):
        result = self._call_tool(tool, arguments)
        assert result.is_error
        return result.content[0].text


@contextmanager
def connect(server):
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(Client(server)) as client:
        yield Agent(portal, client)


@pytest.fixture(scope="module")
def agent(fused_directory):
    """A client of a `kgc mcp` process."""
    arguments = ["-m", "kgc_ray", "mcp", str(fused_directory)]
    with connect(
        StdioServerParameters(command=sys.executable, args=arguments, cwd=CHECKOUT, env=dict(os.environ))
    ) as agent:
        yield agent


def assert_same_estimates(actual, expected, *fields):
    assert len(actual) == len(expected) > 0
    for estimate, result in zip(actual, expected, strict=True):
        assert estimate["probability"] == pytest.approx(result.probability, rel=0.01, abs=1e-6)
        assert estimate["evidence"] == [evidence.text for evidence in result.evidence]
        assert [estimate[field] for field in ("known", *fields)] == [getattr(result, f) for f in ("known", *fields)]


def test_every_tool_is_read_only_and_described(agent):
    tools = {tool.name: tool for tool in agent.list_tools()}
    assert tools.keys() >= {"search_entities", "get_known_facts", "predict", "score_facts", "get_evidence"}
    for tool in tools.values():
        assert tool.annotations.read_only_hint
        assert tool.description
        assert tool.output_schema
        assert all(parameter["description"] for parameter in tool.input_schema["properties"].values())


def test_graph_description_and_search(agent, fused):
    description = agent.call("describe_graph")
    assert sum(relation["facts"] for relation in description["relations"]) == len(fused.graph.full_graph.facts)
    assert description["test_mrr"] == pytest.approx(fused.manifest.test.mrr, abs=1e-3)
    assert description["time_format"] is None
    assert agent.call("predict", tail="Spain", relation="part of", types=description["entity_types"][:1])["answers"]
    assert [relation["id"] for relation in agent.call("describe_graph", relation_filter="PART OF")["relations"]] == [
        "part_of"
    ]
    for query, is_approximate in (("lísb", False), ("Lisbn", True)):
        result = agent.call("search_entities", query=query)
        assert (result["entities"][0]["name"], result["approximate"]) == ("Lisbon", is_approximate)
    assert agent.call("search_entities", query="qqqzzz")["entities"] == []


@pytest.mark.parametrize("relation", [None, "part_of"])
def test_pages_list_each_known_fact_once(agent, fused, relation):
    facts, offset = [], 0
    while offset is not None:
        page = agent.call("get_known_facts", entity="France", relation=relation, limit=7, offset=offset)
        facts += [(fact["head"], fact["relation"], fact["tail"]) for fact in page["facts"]]
        offset = page["next_offset"]
    all_facts = list_fact_ids(fused.graph, fused.graph.full_graph.facts)
    expected = [fact for fact in all_facts if page["entity"]["id"] in fact[::2] and relation in (None, fact[1])]
    assert sorted(facts) == sorted(expected)
    assert sum(page["counts_by_relation"].values()) == len(expected) > 7


def test_estimates_equal_offline_ones(agent, fused):
    for query in (QUERY | {"include_known": True}, {"tail": "Spain", "relation": "part_of", "top": 3}):
        result, expected = agent.call("predict", **query), fused.predict(**query)
        assert_same_estimates(result["answers"], expected.answers, "id", "name")
        assert result["probably_complete"] == expected.probably_complete
    new_entity = {"name": "Gaul", "description": "an old region"}
    result = agent.call("predict", head="Gaul", description=new_entity["description"], relation="part of")
    assert_same_estimates(result["answers"], fused.predict(head=new_entity, relation="part of").answers, "id")

    facts = [FACT, FACT | {"tail": "Portugal"}]
    assert_same_estimates(agent.call("score_facts", facts=facts)["facts"], fused.score(facts), "head", "tail_name")
    relations = agent.call("predict_relations", head="Lisbon", tail="Portugal")["answers"]
    expected = fused.predict_relations("Lisbon", "Portugal", top=5, include_known=True)
    assert_same_estimates(relations, expected.answers, "id")
    assert (relations[0]["id"], relations[0]["known"]) == ("part_of", True)
    missing = agent.call("predict_missing_facts", entity="Lisbon", top=2)["facts"]
    assert_same_estimates(missing, fused.score([{end: fact[end] for end in FACT} for fact in missing]), "head")


def test_evidence_cites_known_facts_and_can_be_limited(agent, fused):
    supported = next(fact for fact in fused.discover(20, max_queries=100) if any(e.facts for e in fact.evidence))
    fact = {end: getattr(supported, end) for end in FACT}
    cited = [step for path in agent.call("get_evidence", **fact)["evidence"] for step in path["facts"]]
    assert cited
    assert all(scored.known for scored in fused.score([{end: step[end] for end in FACT} for step in cited]))
    other_relation = next(id_ for id_ in fused.graph.relations.ids if id_ != cited[0]["relation"])
    limited = agent.call("get_evidence", **fact, evidence_relations=[other_relation])["evidence"]
    assert {step["relation"] for path in limited for step in path["facts"]} <= {other_relation}


@pytest.mark.parametrize(
    ("tool", "arguments", "prefix", "remedy"),
    [
        ("predict", QUERY | {"head": "Lisbn"}, "head: No entity", "Lisbon"),
        ("predict", QUERY | {"relation": "part"}, "relation: No relation", "part_of"),
        ("predict", FACT, "Give exactly one", "score_facts"),
        ("predict", QUERY | {"top": 51}, "top: ", "50"),
        ("predict", QUERY | {"top_k": 3}, "Unknown arguments ['top_k']", "top,"),
        ("predict", QUERY | {"time": "2020-01-01"}, "time: ", "Omit"),
        ("predict", {"head": "Lisbon"}, "relation: ", "required"),
        ("score_facts", {"facts": [FACT, FACT | {"tail": "Spian"}]}, "facts.1.tail: ", "Spain"),
        ("score_facts", {"facts": [FACT] * 51}, "facts: ", "50"),
        ("get_evidence", FACT | {"tail": "Spian"}, "tail: ", "Spain"),
        ("get_known_facts", {"entity": "Lisbon", "relation": "part"}, "relation: ", "part_of"),
        ("predict_missing_facts", {"entity": "Lisbn"}, "entity: ", "Lisbon"),
        ("predict_relations", {"head": "Lisbon", "tail": "Spian"}, "tail: ", "Spain"),
        ("search", {}, "Unknown tool", "search_entities"),
    ],
)
def test_error_names_the_argument_and_the_remedy(agent, tool, arguments, prefix, remedy):
    error = agent.get_error(tool, **arguments)
    assert error.startswith(prefix)
    assert remedy in error


def test_standard_output_holds_only_the_protocol(fused_directory):
    initialization = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}
    messages = [
        {"id": 1, "method": "initialize", "params": initialization},
        {"method": "notifications/initialized"},
        {
            "id": 2,
            "method": "tools/call",
            "params": {"name": "predict_missing_facts", "arguments": {"entity": "Lisbon"}},
        },
    ]
    command = [sys.executable, "-c", NOISY_COMMAND, "mcp", str(fused_directory)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        responses = []
        for message in messages:
            print(json.dumps({"jsonrpc": "2.0"} | message), file=process.stdin, flush=True)
            if "id" in message:
                responses.append(json.loads(process.stdout.readline()))
        remaining_output, log = process.communicate(timeout=120)
    assert (process.returncode, remaining_output) == (0, "")
    assert responses[1]["result"]["structuredContent"]["facts"]
    assert "stray text" in log
    assert "stray bytes" in log


def test_tools_write_nothing_and_follow_decisions_and_updates(model_copy, fused):
    with connect(kgc_ray.create_mcp_server(model_copy)) as agent:

        def score_fact():
            return agent.call("score_facts", facts=[FACT | {"head": "Paris"}])["facts"][0]

        fact = score_fact()
        assert list(model_copy.parent.iterdir()) == [model_copy]
        assert not fact["known"]
        ReviewStore(Directory(model_copy)).record(Decision(**fact, verdict="accepted"))
        wait_until(lambda: score_fact()["probability"] == 1, timeout=60)
        kgc_ray.update(model_copy, [("Paris", "part of", "Spain")], model_copy, force=True)
        wait_until(lambda: score_fact()["known"])


@pytest.mark.parametrize("fixture_name", ["model_directory", "cosign_directory"])
def test_other_methods_are_served(fixture_name, request):
    directory = request.getfixturevalue(fixture_name)
    with connect(kgc_ray.create_mcp_server(directory)) as agent:
        expected = kgc_ray.load_model(directory).predict(**QUERY)
        assert_same_estimates(agent.call("predict", **QUERY)["answers"], expected.answers, "id")


def test_temporal_graph_takes_and_returns_times(temporal_directory, temporal_ranker):
    with connect(kgc_ray.create_mcp_server(temporal_directory)) as agent:
        assert agent.call("describe_graph")["time_format"] == "YYYY-MM-DD"
        [known] = agent.call("get_known_facts", entity="e1", relation="visits", limit=1)["facts"]
        assert agent.call("get_evidence", **{field: known[field] for field in (*FACT, "time")})["known"]
        query = {"head": "e1", "relation": "thanks"}
        assert "needs a time" in agent.get_error("predict", **query)
        expected = temporal_ranker.predict(**query, time=known["time"])
        assert_same_estimates(agent.call("predict", **query, time=known["time"])["answers"], expected.answers, "id")


def test_invalid_models_are_reported(kgc, model_copy, tmp_path):
    result = kgc("mcp", tmp_path / "absent")
    assert (result.code, result.out) == (2, "")
    assert "absent" in result.err
    (model_copy / "train.parquet").write_bytes(b"")
    with connect(kgc_ray.create_mcp_server(model_copy)) as agent:
        assert "train.parquet" in agent.get_error("predict", **QUERY)


def test_creating_a_server_leaves_the_callers_logging_unchanged(fused_directory):
    with connect(kgc_ray.create_mcp_server(fused_directory)):
        assert not logging.getLogger("kgc_ray").filters
