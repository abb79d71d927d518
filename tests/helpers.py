"""Small graphs, fast settings and assertions shared by the tests."""

import json
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pytest

from kgc_ray.io.build_graph import build_split_graph
from kgc_ray.io.merge_tables import GraphTables
from kgc_ray.io.rows import Rows
from kgc_ray.io.tables import make_text_table, parse_facts
from kgc_ray.signals.base import FitContext
from kgc_ray.signals.settings import StructureSettings
from kgc_ray.stages import map_locally
from kgc_ray.storage import Directory
from tests.pretrained_models import TINY_BERT

CHECKOUT = Path(__file__).parents[1]
QUICK_KERMIT = {
    "method": "kermit",
    "encoder": TINY_BERT,
    "epochs": 1,
    "batch_size": 128,
    "entity_tokens": 12,
    "precision": "fp32",
}
QUICK_FUSED = {"encoder": TINY_BERT, "effort": 0.2, "folds": 1, "embedding_width": 32}
_MIN_REPORTED_ATTRIBUTION = 0.05  # an answer's `signals` omits smaller attributions


def format_set_options(settings):
    """Return one `--set=KEY=VALUE` argument per setting."""
    return [f"--set={name}={value}" for name, value in settings.items()]


QUICK_KERMIT_OPTIONS = format_set_options(QUICK_KERMIT)


def make_s3_environment(port):
    """Return the environment variables for an S3 server on loopback `port`."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "id",
        "AWS_SECRET_ACCESS_KEY": "secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def make_graph(train, valid=(), test=(), entities=()):
    """Build a `SplitGraph` from (head, relation, tail[, date]) id tuples and (id, name, description) tuples."""

    def make_fact_table(facts):
        rows = [(*fact, "")[:4] for fact in facts]
        columns = [pa.array([row[index] for row in rows], pa.string()) for index in range(4)]
        return parse_facts(Rows.from_table(Path("facts"), pa.table(columns, ["head", "relation", "tail", "time"])))[0]

    entity_text = make_text_table(*zip(*entities, strict=True)) if entities else None
    splits = {"train": make_fact_table(train), "valid": make_fact_table(valid), "test": make_fact_table(test)}
    return build_split_graph(GraphTables(splits, entity_text), "test")


def make_random_graph(seed, entities=30, relations=3, facts=200, days=0):
    """Build a graph of uniformly random facts, dated within the first `days` days of 2014 if `days` is nonzero."""
    random = np.random.default_rng(seed)
    rows = {
        (f"e{head}", f"r{relation}", f"e{tail}", f"2014-01-{day + 1:02}" if days else "")
        for head, relation, tail, day in random.integers([entities, relations, entities, days or 1], size=(facts, 4))
    }
    return split_rows(rows, random)


def make_temporal_graph(seed, count=500):
    """Build a graph of `count` random `visits` facts, each followed by a reversed `thanks` fact on the next day."""
    random = np.random.default_rng(seed)
    rows = set()
    for guest, host, month, day in random.integers([0, 0, 1, 1], [40, 40, 13, 28], size=(count, 4)):
        rows.add((f"e{guest}", "visits", f"e{host}", f"2014-{month}-{day}"))
        rows.add((f"e{host}", "thanks", f"e{guest}", f"2014-{month}-{day + 1}"))
    return split_rows(rows, random)


def split_rows(rows, random):
    """Build a graph from id tuples, with a random tenth each for validation and test."""
    rows = sorted(rows)
    random.shuffle(rows)
    held_out_count = len(rows) // 10
    return make_graph(rows[2 * held_out_count :], rows[:held_out_count], rows[held_out_count : 2 * held_out_count])


def fit_signal(signal_class, graph, directory, effort=1.0):
    """Fit one signal on `graph`, and return it bound to the training facts."""
    context = FitContext(graph, StructureSettings(embedding_width=32), 0, effort, Directory(directory), map_locally, {})
    return signal_class(graph.train, graph.train, signal_class.fit(context))


def list_fact_ids(graph, facts):
    """Return `facts` as (head, relation, tail) id tuples."""
    entity_ids = graph.entities.ids
    relation_ids = graph.relations.ids
    return [(entity_ids[head], relation_ids[relation], entity_ids[tail]) for head, relation, tail, _ in facts.table]


def write_tsv(path, rows):
    """Write rows of strings to `path`, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join("\t".join(row) + "\n" for row in rows), encoding="utf-8")
    return path


def assert_same_answers(actual, expected):
    """Assert that two `predict` JSON objects are equal, up to rounding from batch size or thread count."""
    for actual_answer, expected_answer in zip(actual["answers"], expected["answers"], strict=True):
        for field, expected_value in expected_answer.items():
            if field == "probability" and "conditional_probability" not in expected_answer:
                field = "conditional_probability"  # which release 0.1.0 reported as `probability`
            actual_value = actual_answer[field]
            if field == "signals":
                for signal, attribution in expected_value.items():
                    assert abs(actual_value.get(signal, _MIN_REPORTED_ATTRIBUTION) - attribution) < 0.02
            elif isinstance(expected_value, float):
                assert abs(actual_value - expected_value) < 1e-4
            else:
                assert actual_value == expected_value


def kill_process_tree(process):
    """Kill a `psutil` process and its descendants."""
    for member in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def assert_processes_exit(processes, seconds=15):
    """Assert that all `processes` exit within `seconds`."""
    remaining = psutil.wait_procs(processes, timeout=seconds)[1]
    running = [process.cmdline()[:3] for process in remaining if process.status() != psutil.STATUS_ZOMBIE]
    assert not running, running


def assert_same_validations(actual, expected):
    """Assert that two KERMIT rankers have equal validation curves, up to rounding from the worker count."""
    curves = (ranker.manifest.training["validations"] for ranker in (actual, expected))
    for actual_validation, expected_validation in zip(*curves, strict=True):
        assert actual_validation == pytest.approx(expected_validation, abs=5e-3)


def post_json(url, body, **headers):
    """POST `body` as JSON. Return the status and the parsed response, or the response text for an error status."""
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"} | headers)
    try:
        with urllib.request.urlopen(request, timeout=60) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
