"""The LLM text of a training run: from `--llm`, from `--enrichment`, or inherited from a stored model."""

from kgc_ray.errors import InputError, SettingsError
from kgc_ray.graph.graph import SplitGraph
from kgc_ray.models.context import Overrides
from kgc_ray.models.kermit.enrichment import Enrichment, PredictedTextIndex
from kgc_ray.pipeline.enrich import LlmOptions, run_enrichment
from kgc_ray.pipeline.enrichment_directory import EnrichmentDirectory
from kgc_ray.pipeline.locks import lock_output_directory
from kgc_ray.pipeline.output_guard import check_outside_models
from kgc_ray.pipeline.recipe import flatten_settings, resolve_recipe
from kgc_ray.pipeline.runs import read_unfinished_run, resolve_persistent_directory
from kgc_ray.progress import log
from kgc_ray.runner import Runner
from kgc_ray.storage import Directory, PathLike

FINGERPRINT_KEY = "LLM text"  # of the text's fingerprint in a run's identity


def prepare_enrichment(
    graph: SplitGraph,
    overrides: Overrides,
    llm_options: LlmOptions | None,
    enrichment_path: PathLike | None,
    runner: Runner,
    output_directory: Directory,
) -> tuple[Enrichment, Overrides]:
    """Return the LLM text for `graph`, and `overrides` extended by the settings that the text was generated with.

    The text is read from `enrichment_path`, or else from beside the model's `output_directory`. With `llm_options`,
    the missing text is generated there first.
    """
    source = EnrichmentDirectory(
        resolve_persistent_directory(enrichment_path)
        if enrichment_path
        else output_directory.get_sibling(".enrichment")
    )
    if llm_options and not _is_used_by_unfinished_run(source, llm_options.name, output_directory):
        check_outside_models(source.directory)
        with lock_output_directory(source.directory):
            run_enrichment(graph, source, llm_options, resolve_recipe(_get_stored_settings(source) | overrides), runner)
    enrichment = source.read()
    _check_settings_match(source, overrides)
    overrides = _get_stored_settings(source) | overrides
    if resolve_recipe(overrides).kermit.predicted_text:
        _check_coverage(enrichment, graph, source)
    return enrichment, overrides


def _is_used_by_unfinished_run(source: EnrichmentDirectory, llm: str, output_directory: Directory) -> bool:
    """An interrupted run resumes with the text that it started with, even if more requests would add some."""
    identity = read_unfinished_run(output_directory)
    if not (identity and source.has_descriptions and source.report and source.report.llm == llm):
        return False
    return bool(identity.get(FINGERPRINT_KEY) == source.read().compute_fingerprint())


def _get_stored_settings(source: EnrichmentDirectory) -> Overrides:
    return dict(flatten_settings(source.report.settings.model_dump(), "enrichment.")) if source.report else {}


def _check_settings_match(source: EnrichmentDirectory, overrides: Overrides) -> None:
    requested = dict(flatten_settings(resolve_recipe(overrides).model_dump()))
    for name, stored_value in _get_stored_settings(source).items():
        if name in overrides and requested[name] != stored_value:
            raise SettingsError(
                f"{source.directory} was written with another {name}: {stored_value!r}, not {requested[name]!r}. "
                "Run `kgc enrich` with this recipe first."
            )


def _check_coverage(enrichment: Enrichment, graph: SplitGraph, source: EnrichmentDirectory) -> None:
    """Log how many training queries have LLM text, and raise `InputError` if none has."""
    queries, _ = graph.train.facts.to_queries()[0].drop_times().deduplicate()
    covered_count = sum(map(bool, PredictedTextIndex(enrichment.predicted_texts, graph.train)(queries)))
    if not covered_count:
        raise InputError(
            f"{source.directory} has LLM text for none of this graph's training queries. Enrich this graph."
        )
    log.info(f"{covered_count:,} of {len(queries):,} training queries have LLM text.")
    if source.report and not source.report.complete:
        log.warning(f"The enrichment in {source.directory} is not complete. Running `kgc enrich` again resumes it.")
