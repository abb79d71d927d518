"""Fixtures shared by all tests: small graphs, trained models, a mock LLM server and the command line."""

import json
import logging
import os
from dataclasses import dataclass

import numpy as np
import pytest

# The tests run several processes on few cores, where busy-waiting OpenMP threads starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import torch

import kgc_ray
from benchmarks.mock_llm_server import MockLlmServer
from kgc_ray.cli.main import main
from kgc_ray.graph.bfs import compute_hop_distances
from kgc_ray.graph.graph import Graph
from kgc_ray.nn.pretrained import fetch_pretrained
from tests.helpers import QUICK_FUSED, QUICK_KERMIT, list_fact_ids, make_graph, make_temporal_graph, write_tsv
from tests.pretrained_models import T5_SMALL

SHARED_RANKERS = []


def share_ranker(ranker):
    """Register `ranker` for `clear_answer_caches`, and return it."""
    SHARED_RANKERS.append(ranker)
    return ranker


@pytest.fixture(autouse=True)
def clear_answer_caches():
    """Keep tests independent of their order: a cached score has the rounding of the batch that computed it."""
    for ranker in SHARED_RANKERS:
        for calibrated_scorer in ranker._calibrated_scorers.values():
            vars(calibrated_scorer).pop("cache", None)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Isolate the tests from the user's cache directory and API key."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KGC_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("OPENAI_API_KEY", raising=False)
        yield


@pytest.fixture
def logs():
    """A function that returns the package's log messages so far, as one string."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("kgc_ray")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    yield lambda: "\n".join(messages)
    logger.removeHandler(handler)


@pytest.fixture(scope="session")
def europe_directory(tmp_path_factory):
    """A small real graph: the subgraph of `places` within two `part_of` hops of four countries, plus its hubs."""
    places = kgc_ray.load_graph("places")
    full_graph = places.full_graph
    entities = places.entities

    def select_relation(relation_id):
        return full_graph.facts[full_graph.facts.relations == full_graph.relations.resolve(relation_id)]

    part_of_graph = Graph(entities, full_graph.relations, select_relation("part_of"))
    countries = np.array([entities.resolve(name) for name in ("Portugal", "Spain", "France", "Italy")])
    is_selected = (compute_hop_distances(part_of_graph, countries, 2) <= 2).any(axis=0) | (full_graph.degrees > 100)

    directory = tmp_path_factory.mktemp("europe")
    for split, facts in places.splits.items():
        selected_facts = facts[is_selected[facts.heads] & is_selected[facts.tails]]
        write_tsv(directory / f"{split}.tsv", list_fact_ids(places, selected_facts))
    text_rows = zip(entities.ids, entities.names, entities.descriptions, strict=True)
    write_tsv(directory / "entities.tsv", [row for index, row in enumerate(text_rows) if is_selected[index]])
    type_rows = [
        (entities.ids[head], entities.names[tail])
        for head, _, tail, _ in select_relation("instance_of").table
        if is_selected[head]
    ]
    write_tsv(directory / "types.tsv", type_rows)
    return directory


@pytest.fixture(scope="session")
def europe(europe_directory):
    return kgc_ray.load_graph(europe_directory)


@pytest.fixture(scope="session")
def model_directory(europe, tmp_path_factory):
    """A KERMIT model of `europe`."""
    directory = tmp_path_factory.mktemp("models") / "europe"
    settings = QUICK_KERMIT | {
        "epochs": 6,
        "learning_rate": 1e-3,
        "entity_tokens": 20,
        "neighbours": 3,
        "hops": 2,
        "hop_bonus": 0.05,
    }
    kgc_ray.train(europe, directory, settings=settings)
    return directory


@pytest.fixture(scope="session")
def ranker(model_directory):
    return share_ranker(kgc_ray.load_model(model_directory))


@pytest.fixture(scope="session")
def fused_directory(europe, tmp_path_factory):
    directory = tmp_path_factory.mktemp("models") / "fused"
    kgc_ray.train(europe, directory, settings=QUICK_FUSED)
    return directory


@pytest.fixture(scope="session")
def fused(fused_directory):
    return share_ranker(kgc_ray.load_model(fused_directory))


@pytest.fixture(scope="session")
def fused_with_kermit(europe, tmp_path_factory):
    overrides = {"method": "fused", "train_kermit": "auto", "max_steps": 8, "epochs": 2, "neighbours": 3}
    settings = QUICK_KERMIT | QUICK_FUSED | overrides
    return share_ranker(
        kgc_ray.train(europe, tmp_path_factory.mktemp("models") / "both", settings=settings, time_budget="2h")
    )


@pytest.fixture(scope="session")
def zero_shot(tmp_path_factory):
    """A fused ranker whose validation and test relations have no training facts. Their names give the answer's type."""
    types = ["city", "river", "poet", "fish", "tool", "song", "tree", "ship", "game", "drug"]
    random = np.random.default_rng(0)
    entities = [(f"{type_name}{index}", f"{type_name} {index}", "") for type_name in types for index in range(25)]
    relations = [(head, verb, tail) for head in types for verb in ("likes", "needs") for tail in types if head != tail]
    facts_by_relation = [
        [
            (f"{head_type}{head}", f"{head_type} {verb} {tail_type}", f"{tail_type}{tail}")
            for head, tail in zip(random.integers(25, size=12), random.integers(8, size=12), strict=True)
        ]
        for head_type, verb, tail_type in random.permutation(relations)[:72]
    ]
    train, valid, test = (
        [fact for facts in subset for fact in facts]
        for subset in (facts_by_relation[12:], facts_by_relation[:6], facts_by_relation[6:12])
    )
    graph = make_graph(train, valid, test, entities)
    return share_ranker(kgc_ray.train(graph, tmp_path_factory.mktemp("models") / "new", settings=QUICK_FUSED))


@pytest.fixture(scope="session")
def temporal_directory(tmp_path_factory):
    """A fused model of a temporal graph with no text."""
    directory = tmp_path_factory.mktemp("models") / "temporal"
    kgc_ray.train(make_temporal_graph(0), directory, settings=QUICK_FUSED)
    return directory


@pytest.fixture(scope="session")
def temporal_ranker(temporal_directory):
    return share_ranker(kgc_ray.load_model(temporal_directory))


@pytest.fixture(scope="session")
def tiny_t5(tmp_path_factory):
    """The directory of a randomly initialized T5 with the real tokenizer, small enough to train in seconds."""
    from transformers import AutoConfig, AutoTokenizer, T5ForConditionalGeneration, set_seed

    directory = tmp_path_factory.mktemp("t5")
    source = fetch_pretrained(T5_SMALL)
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_heads": 4, "num_layers": 2, "num_decoder_layers": 2}
    set_seed(0)
    T5ForConditionalGeneration(AutoConfig.from_pretrained(source, **sizes)).save_pretrained(directory)
    AutoTokenizer.from_pretrained(source).save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def quick_cosign(tiny_t5):
    """Settings that train COSIGN in seconds."""
    sizes = {"collector.examples": 48, "generator.examples": 96, "generator.validation_facts": 10, "budget": 6}
    return {"method": "cosign", "t5": str(tiny_t5), "test_facts": 15, "calibration_queries": 30, "beam": 6} | sizes


@pytest.fixture(scope="session")
def cosign_directory(europe, quick_cosign, tmp_path_factory):
    directory = tmp_path_factory.mktemp("models") / "cosign"
    kgc_ray.train(europe, directory, settings=quick_cosign)
    return directory


@pytest.fixture(scope="session")
def cosign(cosign_directory):
    return share_ranker(kgc_ray.load_model(cosign_directory))


@pytest.fixture(scope="session")
def fused_with_cosign(europe, cosign_directory, tmp_path_factory):
    settings = QUICK_FUSED | {"cosign_model": str(cosign_directory), "without": "text,projection,embedding,words"}
    return share_ranker(kgc_ray.train(europe, tmp_path_factory.mktemp("models") / "with-cosign", settings=settings))


@pytest.fixture
def server():
    """A running `MockLlmServer`."""
    with MockLlmServer() as mock_server:
        yield mock_server


@dataclass
class CommandResult:
    """The exit code, standard output and standard error of one `kgc` command."""

    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def kgc(capsys):
    """A function that runs a `kgc` command in this process and returns its `CommandResult`."""

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, arguments)))
        return CommandResult(exit_info.value.code, *capsys.readouterr())

    return run_command


@pytest.fixture(params=[False, True] if torch.backends.mkldnn.is_available() else [False], ids="onednn={}".format)
def matmul_backend(request, monkeypatch):
    """Run the test with each matmul backend, with the size thresholds lowered so that small inputs use it."""
    monkeypatch.setattr("kgc_ray.nn.linear._PREFERS_ONEDNN", request.param)
    monkeypatch.setattr("kgc_ray.nn.linear._MIN_ONEDNN_MULTIPLICATIONS", 1)
    monkeypatch.setattr("kgc_ray.nn.linear._MIN_PADDED_ROWS", 1)
