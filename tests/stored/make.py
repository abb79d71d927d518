"""Archives a small directory of each stored format, with its expected answers: python -m tests.stored.make NAME

Run it once for each new format version. An existing archive is never regenerated.

format-1.zip predates the calibration's `merged` tensor. format-1_8aa3850.zip was written by the code of commit 8aa3850,
with `without: projection` in the fused model's settings to halve its size.
"""

import json
import shutil
import sys
import tempfile
from contextlib import chdir
from itertools import pairwise
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast, T5ForConditionalGeneration, set_seed

import kgc_ray
from benchmarks.mock_llm_server import MODEL, MockLlmServer, make_completion
from kgc_ray.inference.review import Decision, ReviewStore
from kgc_ray.storage import Directory
from tests.helpers import make_graph, make_temporal_graph

CLASSES = ["river", "town", "hill", "farm"]
COLOURS = ["red", "green", "blue", "grey", "black", "white"]
ENTITIES = [
    (f"{class_name}-{colour}", f"{colour} {class_name}", f"a {class_name}")
    for class_name in CLASSES
    for colour in COLOURS
]


def _build_graph():
    facts = [(f"{a}-{c}", f"near {b}", f"{b}-{c}") for c in COLOURS for a in CLASSES for b in CLASSES if a != b]
    facts += [(f"{k}-{a}", f"like {a} {k}", f"{k}-{b}") for k in CLASSES for a, b in pairwise(COLOURS)]
    return make_graph([fact for index, fact in enumerate(facts) if index % 7 > 1], facts[::7], facts[1::7], ENTITIES)


def _write_tiny_models(directory):
    words = ["<pad>", "</s>", "<unk>", "<extra_id_0>", "<extra_id_1>", *CLASSES, *COLOURS, "a", "near", "like"]
    words += [*"0123456789:,;|#()", "yes", "no", "\u2581", "\u2581yes", "\u2581no"]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    config = {"vocab_size": len(words), "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    set_seed(0)
    bert = AutoModel.from_config(
        AutoConfig.for_model("bert", intermediate_size=8, max_position_embeddings=128, **config)
    )
    t5_config = {"d_kv": 8, "d_ff": 8, "num_decoder_layers": 1, "decoder_start_token_id": 0}
    for name, model in {
        "bert": bert,
        "t5": T5ForConditionalGeneration(AutoConfig.for_model("t5", **config, **t5_config)),
    }.items():
        model.save_pretrained(directory / name)
        PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(directory / name)


def _train_models(directory, server):
    graph = _build_graph()
    llm = {"llm": f"openai:{MODEL}", "llm_url": server.url}
    passage = json.dumps({"passage": " ".join(name for _, name, _ in ENTITIES)})
    server.fault = lambda body: make_completion(passage) if "passage" in str(body["response_format"]) else None
    kermit_settings = {"encoder": "bert", "max_steps": 2}
    fused_settings = {"effort": 0.05, "embedding_width": 8}
    kgc_ray.train(graph, directory / "kermit", method="kermit", settings=kermit_settings, **llm)
    kgc_ray.train(graph, directory / "cosign", method="cosign", settings={"t5": "t5"}, time_budget=0.001, **llm)
    kgc_ray.train(
        graph,
        "fused",
        settings=fused_settings | {"encoder": "bert", "kermit_model": str(directory / "kermit")},
        refit=True,
    )
    kgc_ray.update("fused", [("new", "near town", "town-red")], directory / "fused")
    kgc_ray.train(make_temporal_graph(0, 80), directory / "dated", settings=fused_settings)
    rejected = kgc_ray.load_model(directory / "fused").discover(1)[0]
    ReviewStore(Directory(directory / "fused")).record(
        Decision.model_validate(dict(rejected) | {"verdict": "rejected"}, extra="ignore")
    )
    return rejected


def main(name):
    archive = Path(__file__).parent / name
    assert not archive.with_suffix(".zip").exists(), "a released archive must not be overwritten"
    with tempfile.TemporaryDirectory() as temporary_directory, chdir(temporary_directory), MockLlmServer() as server:
        directory = Path(temporary_directory, "stored")
        _write_tiny_models(Path(temporary_directory))
        rejected = _train_models(directory, server)
        queries = {name: {"head": "hill-red", "relation": "near town"} for name in ("kermit", "cosign")}
        queries["fused"] = {"head": rejected.head, "relation": rejected.relation}
        queries["dated"] = {"head": "e1", "relation": "thanks", "time": "2014-03-03"}
        expected = {
            model: {"query": query, "prediction": kgc_ray.load_model(directory / model).predict(**query).model_dump()}
            for model, query in queries.items()
        }
        (directory / "expected.json").write_text(json.dumps(expected))
        for path in directory.rglob("*.json"):  # removes the temporary path, preserving file sizes
            path.write_bytes(path.read_bytes().replace(temporary_directory.encode(), b"." * len(temporary_directory)))
        shutil.make_archive(str(archive), "zip", directory)


if __name__ == "__main__":
    main(sys.argv[1])
