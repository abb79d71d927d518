"""`kgc audit`: write a model's likeliest wrong facts, or its likeliest duplicate entities, to a file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kgc_ray.distributed.runner import open_runner
from kgc_ray.inference.audit.files import write_audit_results
from kgc_ray.inference.audit.schemas import FactCorrection, PairCorrection
from kgc_ray.inference.review import ReviewStore
from kgc_ray.inference.tables import ResultList
from kgc_ray.io.writers import check_output
from kgc_ray.pipeline.load_model import load_model
from kgc_ray.pipeline.output_file import OutputFile
from kgc_ray.pipeline.runs import resolve_persistent_directory
from kgc_ray.runner import make_stage_mapper


def audit_to_file(
    model: str,
    out: str,
    *,
    top: int,
    duplicates: bool,
    relations: Sequence[str] | None,
    types: Sequence[str] | None,
    workers: int | None,
    address: str | None,
) -> dict[str, Any]:
    """Write the results of `Ranker.audit`, or of `Ranker.find_duplicates`, to `out`, and return their count and path.

    Facts and pairs that a reviewer has decided to keep are left out.
    """
    output_file = OutputFile(out)
    check_output(Path(output_file.path))
    directory = resolve_persistent_directory(model)
    ranker = load_model(directory)
    kept = [correction for correction in ReviewStore(directory).corrections if correction.action == "keep"]
    results: ResultList[Any]
    with open_runner(workers, address) as runner:
        run = make_stage_mapper(runner, uses_gpu=False)
        if duplicates:
            pairs = [pair for pair in kept if isinstance(pair, PairCorrection)]
            results = ranker.find_duplicates(top, types=types, without=pairs, run=run)
        else:
            facts = [fact for fact in kept if isinstance(fact, FactCorrection)]
            results = ranker.audit(top, relations=relations, without=facts, run=run)
    with output_file.open_for_writing() as path:
        write_audit_results(path, results, has_times=ranker.graph.full_graph.is_temporal)
    return {"pairs" if duplicates else "facts": len(results), "out": str(output_file)}
