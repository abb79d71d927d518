"""Time and memory of each command on generated graphs: FB15k-237's size and ten times that, or one given size.

Each command runs in its own process, so its time includes starting Python and loading the model.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.generated import write_generated_graph
from benchmarks.mock_llm_server import MODEL, MockLlmServer
from tests.pretrained_models import TINY_BERT

_ENTITY_COUNT = 14_600  # of the smaller graph
_ROW_COUNT = 350_000  # of the smaller graph; about 310,000 facts after deduplication
_TEST_ROW_COUNT = 500  # of both graphs
_SCORED_FACT_COUNT = 250  # input rows of `kgc score`

# The neural methods train for the same few steps at each size, so their growth measures everything but the steps.
_COMMANDS = {
    "inspect": "inspect {graph}",
    "train": "train {graph} --out {model} {options}",
    "predict": "predict {model} --head e0 --relation {relation}",
    "evaluate": "evaluate {model} --sample 250",
    "score": "score {model} {work}/sample.tsv --out {work}/scored.tsv",
    "discover": "discover {model} --max-queries 1000 --top 100 --out {work}/suggestions.tsv",
    "update": "update {model} {work}/suggestions.tsv --out {work}/updated",
    "export": "export {model} --out {work}/vectors.parquet",
    "report": "report {model} --sample 100 --out {work}/report.html",
    "enrich": "enrich {graph} --llm openai:{llm} --llm-url {url} --max-calls 5000 --out {work}/text",
    "collect": "collect {graph} --out {work}/paths --set hops=2",
    "kermit": "train {graph} --method kermit --out {work}/kermit --set encoder={encoder} --set max_steps=20 "
    "--set validation_facts=300",
    "cosign": "train {graph} --method cosign --out {work}/cosign --time-budget 20s --set generator.validation_facts=8",
}


def run_benchmark(commands, entities, facts, training, out):
    """Measure the comma-separated `commands` on one graph if `entities` is set, or else at two sizes."""
    names = commands.split(",") if commands else list(_COMMANDS)
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(out or temporary_directory)
        if entities:
            return measure_commands(write_generated_graph(work_directory / "graph", entities, facts), names, training)
        graph_directories = (
            write_generated_graph(
                work_directory / f"x{factor}/graph",
                factor * _ENTITY_COUNT,
                factor * _ROW_COUNT,
                test_row_count=_TEST_ROW_COUNT,
            )
            for factor in (1, 10)
        )
        small, large = (measure_commands(directory, names, training) for directory in graph_directories)
    growth = {name: round(large[name]["seconds"] / small[name]["seconds"], 1) for name in names}
    return {"ratio": max(growth.values()), "growth": growth, "small": small, "large": large}


def measure_commands(graph_directory, names, training_option):
    """Run the named commands in order, with their outputs beside `graph_directory`. Return each one's measurements."""
    work_directory = graph_directory.parent
    facts_path = max(graph_directory.iterdir(), key=lambda path: path.stat().st_size)
    with facts_path.open() as file:
        lines = [next(file) for _ in range(1 + _SCORED_FACT_COUNT)]
    (work_directory / "sample.tsv").write_text("".join(lines))
    with MockLlmServer(keep_prompts=False) as server:
        placeholders = {
            "graph": graph_directory,
            "work": work_directory,
            "model": work_directory / "model",
            "llm": MODEL,
            "url": server.url,
            "encoder": TINY_BERT,
            "relation": lines[1].split("\t")[1],
            "options": training_option or "",
        }
        result = {}
        for name in names:
            arguments = [template.format_map(placeholders) for template in _COMMANDS[name].split()]
            result[name] = _measure_command(name, list(filter(None, arguments)))
        return result


def _measure_command(name, arguments):
    start_time = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", "kgc_ray", *arguments, "--json"], stdout=subprocess.PIPE) as process:
        stdout = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert not status, f"{name} failed"
    output = json.loads(stdout)
    result = {"seconds": round(time.perf_counter() - start_time, 1), "peak_gib": round(usage.ru_maxrss / 2**20, 1)}
    if name == "inspect":
        result["facts"] = sum(output["facts"].values())
    if name in ("train", "evaluate"):
        result["mrr"] = round(output.get("test", output)["mrr"], 3)
    print(name, result, flush=True)
    return result
