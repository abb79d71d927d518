"""Prints the results of commands to standard output."""

import json
import shlex
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from kgc_ray.progress import replace_control_characters

if TYPE_CHECKING:
    from kgc_ray.evaluation.evaluator import Evaluation, Metrics
    from kgc_ray.inference.model_directory import Manifest
    from kgc_ray.inference.schemas import Prediction
    from kgc_ray.pipeline.enrichment_directory import EnrichmentReport

_REDIRECTED_WIDTH = 160  # characters per table line when standard output is not a terminal
_MAX_LISTED_SIGNALS = 3  # signals shown per answer


def print_result(result: dict[str, Any], *, as_json: bool) -> None:
    """Print `result` as one JSON object, or else as indented `key: value` lines."""
    if as_json:
        print_json(result)
    else:
        print_summary(result)


def print_json(result: dict[str, Any]) -> None:
    """Print `result` as one line of JSON."""
    print(json.dumps(result))


def print_summary(result: dict[str, Any], indent: str = "") -> None:
    """Print `result` as `key: value` lines, indenting nested dictionaries and omitting None."""
    for name, value in result.items():
        label = f"{indent}{name if '/' in name else name.replace('_', ' ')}:"  # a key with a slash is a path
        if isinstance(value, dict):
            print(replace_control_characters(label))
            print_summary(value, indent + "  ")
        elif value is not None:
            print(replace_control_characters(f"{label} {value:,}" if isinstance(value, int) else f"{label} {value}"))


def print_enrichment(report: "EnrichmentReport", *, dry_run: bool) -> None:
    """Print the request and token counts of `report`, and whether the enrichment is complete."""
    fields = ["prompts", "done", "failed", "missing", "calls", "prompt_tokens", "reply_tokens"]
    groups = {"relations": report.relations, "queries": report.queries}
    rows = [[name, *(f"{getattr(stats, field):,}" for field in fields)] for name, stats in groups.items()]
    print_table(["", *(field.replace("_", " ") for field in fields)], rows)
    if dry_run:
        print("Dry run, without retries. Prompt tokens are estimated; response tokens are an upper bound.")
    else:
        print("The enrichment is complete." if report.complete else "The enrichment is NOT complete.")


def print_evaluation(result: "Evaluation", *, by_relation: bool) -> None:
    """Print the metrics of `result` overall, by direction and optionally by relation, and its protocol."""

    def format_row(label: str, metrics: "Metrics") -> list[str]:
        low, high = metrics.intervals["mrr"]
        hits = (f"{value:.3f}" for value in (metrics.hits_at_1, metrics.hits_at_3, metrics.hits_at_10))
        return [label, f"{metrics.queries:,}", f"{metrics.mrr:.3f}", f"{low:.3f}-{high:.3f}", *hits]

    rows = [format_row("all", result)]
    rows += [format_row(f"{direction} queries", metrics) for direction, metrics in result.by_direction.items()]
    if result.unseen_entities:
        rows.append(format_row("unseen entities", result.unseen_entities))
    if by_relation:
        rows += [format_row(relation, metrics) for relation, metrics in result.by_relation.items()]
    rows += [format_row(f"baseline: {name.replace('_', ' ')}", metrics) for name, metrics in result.baselines.items()]
    print_table([result.split, "queries", "MRR", "95% interval", "Hits@1", "Hits@3", "Hits@10"], rows)
    print(result.protocol)
    if result.calibration_error is not None:
        print(f"Calibration error of the top 10: {result.calibration_error:.3f}")


def print_training_result(directory: str, manifest: "Manifest") -> None:
    """Print the test metrics and the location of a trained model. Programs parse `Test MRR:` and `Model:`."""
    by_relation = len(manifest.target_relations) > 1
    if manifest.cross_validation:
        print("Cross-validation on the training and validation facts:")
        print_evaluation(manifest.cross_validation, by_relation=by_relation)
    if manifest.test:
        print_evaluation(manifest.test, by_relation=by_relation)
        print(f"Test MRR: {manifest.test.mrr:.4f}")
        if name := manifest.test.best_baseline:
            print(f"Best baseline MRR: {manifest.test.baselines[name].mrr:.4f} ({name.replace('_', ' ')})")
    if manifest.test_without_llm_text:
        print(f"Test MRR without LLM text: {manifest.test_without_llm_text.mrr:.4f}")
    print(f"Model: {directory}\nServe it with: kgc serve {shlex.quote(directory)}")


def print_prediction(result: "Prediction") -> None:
    """Print one table row per answer."""
    rows = [
        [
            answer.name,
            answer.id,
            f"{answer.score:.3f}",
            "known" if answer.known else f"{answer.probability:.3f}{' (implied)' * answer.implied}",
            ", ".join(list(answer.signals)[:_MAX_LISTED_SIGNALS]),
            "\n".join(evidence.text for evidence in answer.evidence),
        ]
        for answer in result.answers
    ]
    print_table(["answer", "id", "score", "probability", "signals", "evidence"], rows)
    if known_relations := getattr(result, "known_relations", None):
        print(replace_control_characters(f"Known: {', '.join(known_relations)}"))
    if result.probably_complete:
        print(f"This query is probably complete ({result.complete_probability:.0%}): the graph has all its answers.")


def print_table(headers: list[str], rows: list[list[str]]) -> None:
    """Print `rows` of text below `headers`."""
    table = Table(*(Column(header, overflow="fold") for header in headers), box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*map(replace_control_characters, row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _REDIRECTED_WIDTH
    console.print(table)
