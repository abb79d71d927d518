"""The `kgc` commands, their output and their error messages."""

import csv
import json
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

from benchmarks.mock_llm_server import MODEL
from benchmarks.serving import find_free_port
from kgc_ray.models.registry import list_method_names
from tests.helpers import QUICK_KERMIT_OPTIONS, assert_same_answers, write_tsv
from tests.pretrained_models import TINY_BERT

QUERIES = [("head", "relation", "tail"), ("Lisbon", "part of", ""), ("", "part_of", "Spain")]


def test_help_imports_no_heavy_library():
    program = (
        "import sys, atexit; from kgc_ray.cli.main import main;"
        "atexit.register(lambda: print('loaded', {'numpy', 'pyarrow', 'pydantic', 'ray', 'torch'} & set(sys.modules)));"
        "main(['--help'])"
    )
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert "predict" in output
    assert output.endswith("loaded set()\n")


def test_method_help_lists_every_registered_method(kgc):
    assert ", ".join(list_method_names()) in " ".join(kgc("train", "--help").out.split())


def test_fused_model_predicts_without_importing_transformers(fused_directory):
    statement = f"kgc_ray.load_model({str(fused_directory)!r}).predict(head='Lisbon', relation='part of')"
    subprocess.run(
        [sys.executable, "-c", f"import sys, kgc_ray; {statement}; sys.exit('transformers' in sys.modules)"], check=True
    )


def test_inspect_and_fetch(kgc):
    summary = kgc("inspect", "places", "--json").json
    assert (summary["entities"], summary["relations"], sum(summary["facts"].values())) == (3209, 4, 5377)
    assert "entities: 3,209" in kgc("inspect", "places").out
    assert list(kgc("fetch", "places", "--set", f"encoder={TINY_BERT}", "--json").json["models"]) == [TINY_BERT]


def test_enrich_train_and_evaluate(kgc, europe_directory, server, tmp_path):
    enrich = (
        "enrich",
        europe_directory,
        "--llm",
        f"openai:{MODEL}",
        "--llm-url",
        server.url,
        "--out",
        tmp_path / "text",
    )
    planned = kgc(*enrich, "--dry-run", "--json").json
    assert "NOT complete" in kgc(*enrich, "--max-calls", 50).out
    assert kgc(*enrich, "--json").json["complete"]
    assert server.calls == planned["relations"]["calls"] + planned["queries"]["calls"]

    trained = kgc(
        "train", europe_directory, "--out", tmp_path / "m", "--enrichment", tmp_path / "text", *QUICK_KERMIT_OPTIONS
    )
    result = kgc("evaluate", tmp_path / "m", "--json").json
    assert f"Test MRR: {result['mrr']:.4f}" in trained.out
    assert result.keys() >= {"hits_at_1", "hits_at_3", "hits_at_10", "intervals", "by_relation", "protocol"}
    assert kgc("evaluate", tmp_path / "m", "--direction", "tail", "--json").json["queries"] == result["queries"] // 2
    assert kgc("evaluate", tmp_path / "m", "--graph", europe_directory, "--json").json == result
    printed = " ".join(kgc("evaluate", tmp_path / "m", "--split", "valid").out.split())
    assert "part_of" in printed
    assert "Other true answers in train, valid and test are filtered out" in printed


def test_queries_file_matches_single_queries(kgc, model_directory, tmp_path):
    singles = [
        kgc("predict", model_directory, *query, "--relation", "part of", "--top", 3, "--json").json
        for query in (("--head", "Lisbon"), ("--tail", "Spain"))
    ]
    queries = write_tsv(tmp_path / "queries.tsv", QUERIES)
    for suffix in ("jsonl", "csv", "parquet"):
        assert (
            kgc("predict", model_directory, "--queries", queries, "--out", tmp_path / f"a.{suffix}", "--top", 3).code
            == 0
        )

    for line, single in zip((tmp_path / "a.jsonl").read_text().splitlines(), singles, strict=True):
        assert_same_answers(json.loads(line), single)
    ids = [answer["id"] for single in singles for answer in single["answers"]]
    assert [row["id"] for row in csv.DictReader((tmp_path / "a.csv").read_text().splitlines())] == ids
    assert pq.read_table(tmp_path / "a.parquet")["id"].to_pylist() == ids


def test_read_options_apply_to_every_input_file(kgc, model_directory, tmp_path):
    def predict_file(rows, *options):
        queries, out = write_tsv(tmp_path / "queries.tsv", rows), tmp_path / "a.jsonl"
        assert kgc("predict", model_directory, "--queries", queries, "--out", out, *options).code == 0
        return out.read_text()

    column_options = [f"--column={pair}" for pair in ("tail=1", "relation=2", "head=3")]
    assert predict_file([row[::-1] for row in QUERIES[1:]], *column_options) == predict_file(QUERIES)
    assert predict_file([QUERIES[0], *(row[::-1] for row in QUERIES[1:])], *column_options) == predict_file(QUERIES)

    (tmp_path / "list.txt").write_text("Lisbon\u00a0\nMadrid\n", encoding="cp1252")
    candidate_options = ("--candidates", tmp_path / "list.txt", "--encoding", "windows-1252")
    assert "Madrid" in predict_file(QUERIES, *candidate_options)
    assert kgc("discover", model_directory, "--top", 2, "--out", tmp_path / "d.csv", *candidate_options).code == 0


def test_graph_text_is_not_parsed_as_markup(kgc, model_directory):
    assert (
        "[part of]"
        in kgc("predict", model_directory, "--head", "Lisbon", "--relation", "part of", "--include-known").out
    )


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("inspect nowhere.tsv", "no file or directory nowhere.tsv"),
        ("inspect {tmp}", "queries.tsv, line 3"),
        ("train places --out {tmp}/m --set epoch=1", "kermit.training.epochs"),
        ("train places --out {tmp}/m --set epochs=0", "kermit.training.epochs"),
        ("train places --out {tmp}/m --set temperature=1", "ambiguous"),
        ("train places --out {tmp}/m --set epochs", "KEY=VALUE"),
        ("train places --out {tmp}/m --time-budget soon", "90s, 60m or 2h"),
        ("train places --out {tmp}/m --recipe kermit", "kermit-wn18rr"),
        ("train places --out {tmp}/m --method magic", "'kermit'"),
        ("train places --out {tmp}/m --enrichment {tmp}", "kgc enrich"),
        ("train places --out {tmp}/m --set encoder={tmp}", "Cannot open the model"),
        (f"train places --out {{tmp}}/m --set encoder={TINY_BERT} --set entity_tokens=600", "Lower entity_tokens"),
        ("train places --out {tmp}/queries.tsv", "is a file"),
        ("train places --out {tmp}/m --address 127.0.0.1:{port}", "No Ray head"),
        ("train places --out {tmp}/m --address ray://127.0.0.1:{port}", "ray job submit"),
        ("train places --out {tmp}/m --max-calls 5", "require --llm"),
        ("train places --out {tmp}/m --method cosign --set activation_gib=1", "is for --method kermit"),
        ("enrich places --out {tmp}/e --llm gpt", "vllm:MODEL"),
        (f"enrich places --out {{tmp}}/e --llm hf:{TINY_BERT}", "no chat template"),
        ("evaluate {tmp}", "not a model"),
        ("predict {model} --head Lisbon", "--relation"),
        ("predict {model} --queries {tmp}/queries.tsv --out {tmp}/a.jsonl", "queries.tsv, line 4"),
        ("predict {model} --queries {tmp}/queries.tsv --out {tmp}/a.txt", ".jsonl"),
        ("predict {model} --queries {tmp}/queries.tsv --out {tmp}/queries.tsv", "overwrite"),
        ("predict {model} --queries {tmp}/queries.tsv --out {tmp}/a.jsonl --column head=haed", "the column haed"),
        ("score {model} {tmp}/queries.tsv --out {tmp}/a.jsonl --column tail=tial", "the column tial"),
        ("predict {model} --head Lisbon --relation part_of --llm hf:x", "no use for --llm"),
        ("serve {model} --host 0.0.0.0", "KGC_TOKEN"),
    ],
)
def test_user_error_prints_one_message_and_exits_with_2(kgc, model_directory, tmp_path, command, message):
    write_tsv(tmp_path / "queries.tsv", [*QUERIES, ("Atlantis", "part of", "")])
    result = kgc(*command.format(tmp=tmp_path, model=model_directory, port=find_free_port()).split())
    assert (result.code, result.out) == (2, "")
    assert message in result.err
    assert not (tmp_path / "a.jsonl").exists()
