"""`kgc enrich`: an LLM writes each relation's phrase and inverse, then describes the answer to each distinct query."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from kgc_ray.distributed.runner import open_runner
from kgc_ray.errors import SettingsError
from kgc_ray.graph.facts import Queries
from kgc_ray.graph.graph import SplitGraph
from kgc_ray.io.load import load_graph
from kgc_ray.llm.settings import LlmConfig
from kgc_ray.models.kermit.enrichment import build_predicted_text_table, list_relation_phrases
from kgc_ray.models.kermit.prompts import (
    AnswerDescription,
    FewShotExamples,
    PredictionPrompts,
    RelationPhrasePrompts,
    RelationPhrases,
    hash_ids,
    mix_hashes,
)
from kgc_ray.pipeline.enrichment_directory import (
    MAX_FAILURE_FRACTION,
    EnrichmentDirectory,
    EnrichmentReport,
    PhrasesByRelation,
    make_phrase_table,
)
from kgc_ray.pipeline.llm_client import BatchLlmClient, RequestStats, build_no_response_error
from kgc_ray.pipeline.locks import lock_output_directory
from kgc_ray.pipeline.output_guard import check_outside_models
from kgc_ray.pipeline.recipe import Recipe, read_overrides, resolve_recipe
from kgc_ray.pipeline.runs import resolve_persistent_directory
from kgc_ray.progress import log, show_logs
from kgc_ray.runner import Runner
from kgc_ray.storage import PathLike


@dataclass(frozen=True)
class LlmOptions:
    """The LLM options of a command, before parsing. `relation_llm` replaces `name` for relation phrases."""

    name: str
    url: str | None
    relation_llm: str | None
    max_calls: int | None


def enrich(
    graph: Any,
    out: PathLike,
    *,
    llm: str,
    llm_url: str | None = None,
    relation_llm: str | None = None,
    max_calls: int | None = None,
    dry_run: bool = False,
    recipe: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    workers: int | None = None,
    address: str | None = None,
) -> EnrichmentReport:
    """Enrich `graph` into the directory `out`, requesting only responses that are not cached there.

    The arguments are the options of `kgc enrich`. Returns the counts of prompts, calls and tokens.
    """
    show_logs()
    resolved_recipe = resolve_recipe(read_overrides(recipe, settings))
    directory = EnrichmentDirectory(resolve_persistent_directory(out))
    options = LlmOptions(llm, llm_url, relation_llm, max_calls)
    check_outside_models(directory.directory)
    with (
        nullcontext() if dry_run else lock_output_directory(directory.directory),
        open_runner(workers, address) as runner,
    ):
        return run_enrichment(load_graph(graph), directory, options, resolved_recipe, None if dry_run else runner)


def run_enrichment(
    graph: SplitGraph, directory: EnrichmentDirectory, options: LlmOptions, recipe: Recipe, runner: Runner | None
) -> EnrichmentReport:
    """Enrich `graph` into `directory`, and return the report. With `runner=None`, only estimate calls and tokens."""
    if options.max_calls is not None and options.max_calls < 0:
        raise SettingsError("--max-calls cannot be negative.")
    llm = LlmConfig.parse(options.name, options.url, recipe.llm)
    relation_llm = LlmConfig.parse(options.relation_llm, options.url, recipe.llm) if options.relation_llm else llm
    examples = FewShotExamples(graph.train, recipe.enrichment.examples)
    client = BatchLlmClient(directory.cache_directory, runner, options.max_calls)
    report = EnrichmentReport(llm=options.name, settings=recipe.enrichment)

    edited = directory.read_edited_phrases()
    generated, report.relations = _request_relation_phrases(client, relation_llm, examples, edited)
    # Query prompts contain the phrases, so queries requested without any would be paid for again later.
    if runner and report.relations.failed == len(graph.relations):
        raise build_no_response_error(relation_llm, "; ".join(report.relations.errors))
    generated = directory.generated_phrases | generated
    phrases_by_relation = dict.fromkeys(graph.relations.ids, ("", "")) | generated | edited
    if runner:
        directory.write_phrases(phrases_by_relation)
        # Keep the earlier report for now: it matches the stored descriptions.
        directory.write_report(directory.report or report, generated)

    queries = _select_queries(graph, recipe.enrichment.query_share if recipe.kermit.predicted_text else 0)
    phrases = list_relation_phrases(graph.relations, make_phrase_table(phrases_by_relation))
    responses, report.queries = client(llm, PredictionPrompts(examples, phrases, queries, recipe.enrichment), "Queries")
    report.complete = all(
        not stats.missing and stats.failed <= MAX_FAILURE_FRACTION * stats.prompts
        for stats in (report.relations, report.queries)
    )
    # An empty result never replaces stored descriptions.
    if runner and (report.queries.done or not directory.has_descriptions):
        texts = pa.array(
            (AnswerDescription.model_validate_json(response).to_text() for response in responses if response),
            pa.string(),
        )
        directory.write_descriptions(
            build_predicted_text_table(graph.train, queries[np.flatnonzero(list(map(bool, responses)))], texts)
        )
        directory.write_report(report, generated)
    if runner:
        _report_failures(report)
    return report


def _request_relation_phrases(
    client: BatchLlmClient, llm: LlmConfig, examples: FewShotExamples, edited: PhrasesByRelation
) -> tuple[PhrasesByRelation, RequestStats]:
    """Request the phrases of the relations that are not in `edited`, and return them with the request counts."""
    ids = examples.graph.relations.ids
    relations = np.flatnonzero([id_ not in edited for id_ in ids])
    responses, stats = client(llm, RelationPhrasePrompts(examples, relations), "Relations")
    parsed = {
        ids[index]: RelationPhrases.model_validate_json(response)
        for index, response in zip(relations, responses, strict=True)
        if response
    }
    return {id_: (phrases.phrase, phrases.inverse) for id_, phrases in parsed.items()}, stats


def _select_queries(graph: SplitGraph, fraction: float) -> Queries:
    """Return a hashed `fraction` of the distinct queries of all splits, grouped by relation."""
    queries, _ = graph.full_graph.facts.to_queries()[0].drop_times().deduplicate()
    relation_hashes = hash_ids(graph.relations)[queries.relations // 2] + (queries.relations % 2).astype(np.uint64)
    queries = queries[mix_hashes(hash_ids(graph.entities)[queries.entities], relation_hashes) / 2**64 < fraction]
    return queries[queries.argsort_by_relation()]


def _report_failures(report: EnrichmentReport) -> None:
    """Log failed and missing responses. Raises `LlmError` if some queries failed and none succeeded."""
    for label, stats in (("relations", report.relations), ("queries", report.queries)):
        if stats.failed:
            reasons = "; ".join(f"{error} ({count:,})" for error, count in stats.errors.items())
            log.warning(
                f"{stats.failed:,} of {stats.prompts:,} {label} failed: {reasons}. "
                "Running again retries server failures; a higher `attempts` setting retries invalid responses."
            )
        if stats.missing:
            log.warning(
                f"{stats.missing:,} of {stats.prompts:,} {label} are beyond --max-calls. Run again to continue."
            )
    if report.queries.failed and not report.queries.done:
        raise build_no_response_error(report.llm, "; ".join(report.queries.errors))
