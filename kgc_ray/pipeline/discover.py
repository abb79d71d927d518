"""`kgc predict --queries`, `kgc score` and `kgc discover`: run a model and write its results to a file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kgc_ray.distributed.runner import open_runner
from kgc_ray.errors import SettingsError
from kgc_ray.inference.fact_files import read_candidates, read_fact_file, write_scored_facts
from kgc_ray.inference.query_files import predict_file
from kgc_ray.inference.ranker import Ranker
from kgc_ray.inference.schemas import ScoredFact
from kgc_ray.io.options import ReadOptions
from kgc_ray.io.writers import RDF_SUFFIXES, check_output
from kgc_ray.pipeline.load_model import load_model
from kgc_ray.pipeline.output_file import OutputFile
from kgc_ray.pipeline.runs import resolve_persistent_directory
from kgc_ray.runner import make_stage_mapper


def predict_to_file(
    ranker: Ranker, queries: Path, out: str, options: dict[str, Any], read_options: dict[str, Any]
) -> dict[str, Any]:
    """Write the answers to the query file `queries` to `out`, and return the query count and the path.

    `options` are those of `Ranker.predict`, and `read_options` those of `ReadOptions`.
    """
    output_file = OutputFile(out)
    check_output(Path(output_file.path), source=queries)
    with output_file.open_for_writing() as path:
        query_count = predict_file(ranker, queries, path, options, ReadOptions.parse(read_options))
    return {"queries": query_count, "out": str(output_file) if "://" in out else out}  # an address may hold a secret


def score_file(
    model: str,
    facts: Path,
    out: str,
    llm: str | None,
    llm_url: str | None,
    read_options: dict[str, Any],
    **options: Any,
) -> dict[str, Any]:
    """Score the fact file `facts` with `model`, write the result to `out`, and return the fact count and the path.

    `options` are those of `Ranker.score`.
    """
    output_file = OutputFile(out)
    check_output(Path(output_file.path), source=facts, allow_rdf=True)
    ranker = load_model(model, llm=llm, llm_url=llm_url)
    _check_format_supports_times(ranker, output_file.name)
    input_facts = read_fact_file(ranker.graph, facts, ReadOptions.parse(read_options))
    return _write_facts(ranker, ranker.score(input_facts, **options), output_file)


def discover_to_file(
    model: str,
    out: str,
    candidates: Path | None,
    encoding: str | None,
    workers: int | None,
    address: str | None,
    llm: str | None,
    llm_url: str | None,
    **options: Any,
) -> dict[str, Any]:
    """Write the most probable missing facts of `model` to `out`, and return the fact count and the path.

    `candidates` is a file of entity ids in `encoding`. `options` are those of `Ranker.discover`.
    """
    output_file = OutputFile(out)
    check_output(Path(output_file.path), source=candidates, allow_rdf=True)
    ranker = load_model(resolve_persistent_directory(model), llm=llm, llm_url=llm_url)
    _check_format_supports_times(ranker, output_file.name)
    candidate_ids = read_candidates(ranker.graph.entities, candidates, encoding) if candidates else None
    with open_runner(workers, address) as runner:
        discovered = ranker.discover(
            candidates=candidate_ids,
            run=make_stage_mapper(runner, uses_gpu=ranker.manifest.uses_gpu),
            **options,
        )
    return _write_facts(ranker, discovered, output_file)


def _check_format_supports_times(ranker: Ranker, file_name: str) -> None:
    if file_name.lower().endswith(RDF_SUFFIXES) and ranker.graph.full_graph.is_temporal:
        raise SettingsError(f"--out {file_name} cannot hold the times of facts. Write .csv, .tsv, .jsonl or .parquet.")


def _write_facts(ranker: Ranker, facts: Sequence[ScoredFact], output_file: OutputFile) -> dict[str, Any]:
    with output_file.open_for_writing() as path:
        write_scored_facts(path, facts, has_times=ranker.graph.full_graph.is_temporal)
    return {"facts": len(facts), "out": str(output_file)}
