"""The command line of the benchmarks. Each subcommand calls `run_benchmark` in the module of the same name."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from importlib import import_module

from kgc_ray.cli.output import print_summary
from kgc_ray.errors import KgcError
from kgc_ray.pipeline.recipe import parse_assignments

_REQUIRED = object()  # the default of an option that must be given
_OPTION_HELP = {
    "graph": "a benchmark data set's name, or its directory",
    "rounds": "number of alternating rounds of ours and the baseline",
    "steps": "timed steps per round, at most one epoch",
    "out": "directory in which to keep the outputs",
    "seconds": "duration of the run",
    "calls": "approximate number of LLM calls for the sampled entities, at one call per fact",
    "training": "one more option of `kgc train`, as in --training=--time-budget=1h",
    "commands": "comma-separated commands to time; by default all",
    "parts": "comma-separated subset of throughput, train, decode, kermit, cosign and tests",
    "discover": "also count the test facts among this many suggestions",
    "hidden": "comma-separated percentages of the facts to hide; 1/20 gives each relation one of the two",
    "model": "a model directory",
}


def build_parser():
    """Return the parser, with one subcommand per benchmark."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    subparsers = parser.add_subparsers(dest="name", required=True)

    def add_benchmark(name, description, graph="fb15k-237", *, has_settings=True, **defaults):
        """Add a subcommand with one option per default. With `graph=None` it takes neither --graph nor --set."""
        subparser = subparsers.add_parser(name, help=description, description=description)
        subparser.add_argument("--json", action="store_true")
        if graph:
            defaults["graph"] = graph
        if graph and has_settings:
            subparser.add_argument(
                "--set", action="append", dest="settings", metavar="KEY=VALUE", help="override one setting"
            )
        for option, default in defaults.items():
            subparser.add_argument(
                f"--{option.replace('_', '-')}",
                type=int if isinstance(default, int) else str,
                default=default,
                required=default is _REQUIRED,
                help=_OPTION_HELP.get(option),
            )

    add_benchmark("accuracy", "test metrics, time and memory of a default run", out=None, discover=0)
    add_benchmark("signals", "each signal alone, and the combiner without it", None, model=_REQUIRED, facts=6_000)
    add_benchmark("train", "KERMIT training against sentence-transformers' trainer", rounds=2, steps=2, seconds=90)
    add_benchmark("enrich-stage", "throughput of the enrichment stage with a mock server", workers=2)
    add_benchmark("enrich", "enrichment against one call per fact, on llama.cpp's server", calls=48, concurrency=2)
    add_benchmark("evaluate", "filtered ranking against PyKEEN's evaluator", facts=4_000, rounds=2)
    add_benchmark("quality", "time to exceed PyKEEN's best MRR", minutes=30)
    add_benchmark("paths", "path collection against networkx", queries=1_000, rounds=4)
    add_benchmark("decode", "beam search against transformers' generate", queries=16, rounds=4)
    add_benchmark(
        "context", "COSIGN with each context setting", contexts="collected,pruned,none", facts=500, generator_time="7m"
    )
    add_benchmark("read", "each reader's speed and scaling, and a large TSV", None, facts=200_000, large=10_000_000)
    add_benchmark("update", "adding entities with kgc update, against training with them", "wn18rr", model=None)
    add_benchmark(
        "serve", "serving against FastAPI with sentence-transformers", "places", model=None, queries=1_024, rounds=4
    )
    add_benchmark(
        "latency", "single-query latency against an empty Serve handler", None, model=_REQUIRED, queries=1_000, rounds=4
    )
    add_benchmark("startup", "the start of kgc serve, without Ray and on it", None, model=_REQUIRED)
    add_benchmark("endpoints", "latency of each HTTP route", None, model=_REQUIRED, rounds=9)
    add_benchmark(
        "overload", "overload and a killed replica", None, model=_REQUIRED, seconds=300, connections=1_000, workers=1
    )
    add_benchmark(
        "scale", "each command on generated graphs", None, commands=None, entities=0, facts=0, training=None, out=None
    )
    add_benchmark("relations", "filtered MRR of relation prediction", None, model=_REQUIRED, split="test", facts=1_000)
    add_benchmark(
        "logic", "validation facts that the learned logic excludes", "codex-s", has_settings=False, missing_percent=0
    )
    add_benchmark("audit", "planted wrong facts and duplicates that kgc audit finds", "places", model=None, seed=7)
    add_benchmark("properties", "one relation's MRR and short suggestions", None, model=_REQUIRED, relation="route")
    add_benchmark(
        "probabilities",
        "promised against hidden facts, before and after review",
        "codex-s",
        hidden="1,5,20",
        seed=0,
        max_queries=4_000,
        out=None,
    )
    add_benchmark("refit", "what training on held-out facts adds in use", None, model=_REQUIRED, facts=2_000)
    add_benchmark("gpu", "all GPU measurements, without Ray", parts=None, steps=40, time_budget="10m")
    return parser


def main():
    """Run the benchmark that the command line names, and print its result."""
    parser = build_parser()
    options = vars(parser.parse_args())
    module_name = options.pop("name").replace("-", "_")
    as_json = options.pop("json")
    try:
        if "settings" in options:
            options["settings"] = parse_assignments(options["settings"])
        with redirect_stdout(sys.stderr):
            result = import_module(f"benchmarks.{module_name}").run_benchmark(**options)
    except KgcError as error:
        parser.exit(2, f"Error: {error}\nA local copy of the graph can be given with --graph.\n")
    if as_json:
        print(json.dumps(result))
    else:
        print_summary(result)


if __name__ == "__main__":
    main()
