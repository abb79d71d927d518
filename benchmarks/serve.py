"""Serving a BERT-base KERMIT model, against the same encoder behind FastAPI and sentence-transformers.

Speed does not depend on the weights' values, so the model trains for one step.
"""

import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

import kgc_ray
from benchmarks.serving import (
    find_free_port,
    get_answer_ids,
    run_server,
    sample_distinct_queries,
    send_requests,
    wait_for_server,
)
from kgc_ray.nn.pretrained import fetch_pretrained

ENCODER = "google-bert/bert-base-uncased"
_SETTINGS = {"encoder": ENCODER, "entity_tokens": 50, "max_steps": 1, "batch_size": 16, "hops": 0}
_CONNECTION_COUNT = 32  # concurrent clients; as many extra queries warm up each server
_HELD_OUT_FACT_COUNT = 20  # validation and test facts, to keep training short


def run_benchmark(graph, settings, model, queries, rounds):
    """Send `queries` requests to each server, and return their throughput. `model` is trained if it does not exist."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        model_directory = Path(model or Path(temporary_directory, "model"))
        if not model_directory.exists():
            split_graph = kgc_ray.load_graph(graph)
            split_graph = replace(
                split_graph,
                valid=split_graph.valid.sample(_HELD_OUT_FACT_COUNT),
                test=split_graph.test.sample(_HELD_OUT_FACT_COUNT),
            )
            kgc_ray.train(split_graph, model_directory, method="kermit", settings=_SETTINGS | settings)
        ranker = kgc_ray.load_model(model_directory)
        _write_baseline_files(ranker, Path(temporary_directory))
        bodies = sample_distinct_queries(ranker.graph, queries + _CONNECTION_COUNT)
        del ranker  # frees the model before the two servers load theirs

        port = find_free_port()
        baseline_url = f"http://127.0.0.1:{port}"
        baseline = subprocess.Popen([sys.executable, "-m", "benchmarks.plain_endpoint", temporary_directory, str(port)])
        try:
            with run_server(model_directory) as url:
                wait_for_server(baseline, f"{baseline_url}/openapi.json")
                return _compare_servers({"ours": url, "baseline": baseline_url}, bodies, rounds)
        finally:
            baseline.kill()


def _compare_servers(urls, bodies, rounds):
    seconds = dict.fromkeys(urls, 0.0)
    answers = {name: [] for name in urls}
    for url in urls.values():
        send_requests(f"{url}/v1/predict", bodies[:_CONNECTION_COUNT], _CONNECTION_COUNT)
    for round_index in range(rounds):
        round_bodies = bodies[_CONNECTION_COUNT + round_index :: rounds]
        for name, url in urls.items():
            responses = send_requests(f"{url}/v1/predict", round_bodies, _CONNECTION_COUNT, extract=get_answer_ids)
            assert all(response.status == 200 for response in responses)
            seconds[name] += responses[-1].end_time
            answers[name] += [response.value for response in sorted(responses)]
    overlaps = [len({*ours} & {*baseline}) / len(ours) for ours, baseline in zip(*answers.values(), strict=True)]
    return {
        "ratio": round(seconds["baseline"] / seconds["ours"], 2),
        "top_10_overlap": round(float(np.mean(overlaps)), 4),
        "requests_per_second": {name: round(len(overlaps) / elapsed, 1) for name, elapsed in seconds.items()},
    }


def _write_baseline_files(ranker, directory):
    """Write the files that `benchmarks.plain_endpoint` reads, with text truncated to our token budgets."""
    scorer = ranker.get_scorer("all")
    scorer.model.query_encoder.save(directory / "encoder")
    AutoTokenizer.from_pretrained(fetch_pretrained(scorer.settings.encoder)).save_pretrained(directory / "encoder")
    np.save(directory / "vectors.npy", ranker.vectors())

    graph = ranker.graph.full_graph
    ids = graph.entities.ids
    input_builder = scorer.input_builder
    tokens = input_builder.entity_tokens.texts
    texts = input_builder.tokenizer.backend.decode_batch([tokens[entity].tolist() for entity in range(len(ids))])
    relation_keys = [f"{relation_id}\t{direction}" for relation_id in graph.relations.ids for direction in (0, 1)]
    known_answers = {}
    queries, answers = graph.facts.to_queries()
    for entity, relation, answer in zip(queries.entities, queries.relations, answers, strict=True):
        known_answers.setdefault(f"{ids[entity]}\t{relation_keys[relation]}", []).append(ids[answer])
    text_by_id = dict(zip(ids, texts, strict=True))
    phrase_by_relation = dict(zip(relation_keys, input_builder.phrases, strict=True))
    (directory / "graph.json").write_text(json.dumps([ids, text_by_id, phrase_by_relation, known_answers]))
