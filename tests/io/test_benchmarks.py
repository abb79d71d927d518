"""Each benchmark loads by name, from small files in its original layout on a local server."""

import hashlib
import json
import threading
from datetime import date
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kgc_ray import load_graph
from kgc_ray.errors import InputError
from kgc_ray.io import datasets
from tests.helpers import list_fact_ids

SPLITS = {"train": "x\tr\ty", "valid": "y\tr\tx", "dev": "y\tr\tx", "test": "x\tr\tx"}
TEXT = {
    "wordnet-mlj12-definitions.txt": "x\t__sea_lion_NN_2\tan eared seal  \ny\t__bark_VB_1\tyap\nz\t__other_NN_1\t",
    "FB15k_mid2name.txt": "x\tSea_lion\ny\tBark\nz\tOther",
    "FB15k_mid2description.txt": 'x\t"An \\"eared\\" seal.\\nIt swims."@en\r\n',
    "relation2text.txt": "r\tis known for\ns\tis not used",
    "entity2text.txt": "x\tsea lion\ny\tbark, loud",
    "entity2textlong.txt": "x\tan eared seal",
    "entity2id.txt": "2\ny\t0\nx\t1",
    "entityid2description.txt": "2\n0\t (Peru)\n1\tMedia (Chile)",
    "entities.json": json.dumps({i: {"label": f"{i} label", "description": "an eared seal"} for i in "xyz"}),
    "relations.json": json.dumps({"r": {"label": "is known for", "description": ""}}),
}
EXPECTED = {
    "wn18rr": ("sea lion", "an eared seal"),
    "fb15k-237": ("Sea lion", 'An "eared" seal. It swims.'),
    "fb15k-237n": ("Sea lion", 'An "eared" seal. It swims.'),
    "icews14": ("x", "Media (Chile)"),
    "nell-one": ("sea lion", ""),
    "codex-s": ("x label", "an eared seal"),
    "umls": ("sea lion", "an eared seal"),
}


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Serves every pinned path with small content, whose hashes replace the pinned ones."""
    sources = datasets._read_sources()
    requested_paths = []
    for source in sources:
        name = source["file"]
        split = name.removeprefix("icews_2014_").partition(".")[0]
        content = (TEXT.get(name) or SPLITS[split] + "\t2014-05-13" * name.startswith("icews")).encode()
        path = tmp_path / "site" / source["path"]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        source["git_hash"] = hashlib.sha1(f"blob {len(content)}\0".encode() + content).hexdigest()
        source["sha256"] = hashlib.sha256(content).hexdigest()

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            requested_paths.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "site")) as site:
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(datasets, "_read_sources", lambda: sources)
        monkeypatch.setenv("KGC_DATA_MIRROR", f"http://127.0.0.1:{site.server_port}")
        monkeypatch.setenv("KGC_CACHE", str(tmp_path / "cache"))
        yield requested_paths
        site.shutdown()


@pytest.mark.parametrize("name", datasets.list_benchmark_names())
def test_a_benchmark_loads_by_name_and_is_cached(mirror, name):
    graph = load_graph(name)
    assert [list_fact_ids(graph, facts) for facts in graph.splits.values()] == [
        [tuple(f)] for f in ("xry", "yrx", "xrx")
    ]
    assert graph.entities.ids == ["x", "y"]
    assert (graph.entities.names[0], graph.entities.descriptions[0]) == EXPECTED[name]
    assert graph.relations.names == ["r" if name == "icews14" else "is known for"]
    assert graph.train.is_temporal == (name == "icews14")

    download_count = len(mirror)
    assert load_graph(name.upper()).compute_fingerprint() == graph.compute_fingerprint()
    assert len(mirror) == download_count > 0


def test_a_changed_file_is_never_used(mirror, tmp_path):
    expected_fingerprint = load_graph("umls").compute_fingerprint()
    cached = tmp_path / "cache/graphs/umls/train.tsv"
    cached.write_text("a\tb\tc")
    assert load_graph("umls").compute_fingerprint() == expected_fingerprint

    cached.unlink()
    (published,) = (tmp_path / "site").rglob("umls/train.tsv")
    published.write_text("a\tb\tc")
    with pytest.raises(InputError, match="hash differs"):
        load_graph("umls")
    assert not cached.exists()
    published.unlink()
    with pytest.raises(InputError, match=r"Cannot download.*404"):
        load_graph("umls")


def test_numbered_facts_are_head_tail_relation(tmp_path):
    files = {
        "entity2id.txt": "2\r\nx\t1\r\ny\t0\r\n",
        "relation2id.txt": "1\nr\t0\n",
        "entityid2name.txt": "2\n0\tbark , VB , 1\n1\tsea lion , NN , 2\n",
        "train2id.txt": "1\n1 0 0 May-13\n",
        "valid2id.txt": "1\n0 1 0 Feb-02\n",
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content.encode())
    graph = load_graph(tmp_path)
    assert list_fact_ids(graph, graph.train.facts) == [("x", "r", "y")]
    assert graph.train.facts.times.tolist() == [date(2014, 5, 13).toordinal()]
    assert graph.entities.names == ["sea lion", "bark"]

    for content, message in [("2\n1 0 0\n", "truncated"), ("1\n1 7 0\n", "line 2 .*entity2id")]:
        (tmp_path / "train2id.txt").write_text(content)
        with pytest.raises(InputError, match=message):
            load_graph(tmp_path)


def test_nell_tasks_join_the_background_graph(tmp_path):
    (tmp_path / "path_graph").write_text("a\tbase\tb\n")
    for name in ("train", "dev", "test"):
        (tmp_path / f"{name}_tasks.json").write_text(json.dumps({name: [["a", name, "b"]]}))
    graph = load_graph(tmp_path)
    relations = [[relation for _, relation, _ in list_fact_ids(graph, facts)] for facts in graph.splits.values()]
    assert relations == [["base", "train"], ["dev"], ["test"]]
