"""The commands that prepare a graph, and train or update a model."""

from typing import Annotated, Any

from typer import Argument, Option

from kgc_ray.cli import options as common
from kgc_ray.cli.graph_options import GraphOptions, add_graph_options
from kgc_ray.errors import LlmError


@add_graph_options()
def inspect_graph(graph_options: GraphOptions, graph: common.GraphName, json: common.Json = False) -> None:
    """Show how a graph is read, and count its facts, text, duplicates and leakage between splits."""
    from kgc_ray.cli import output
    from kgc_ray.graph.summary import compute_statistics, format_input_summary, summarize_graph
    from kgc_ray.io.load import convert_memory_errors, load_graph

    with convert_memory_errors(graph):
        loaded = load_graph(graph, **graph_options)
        if json:
            output.print_json(summarize_graph(loaded))
        else:
            print(format_input_summary(loaded))
            output.print_summary(compute_statistics(loaded))


@add_graph_options()
def fetch_downloads(
    graph_options: GraphOptions,
    graph: common.GraphName,
    method: common.Method = None,
    llm: common.OptionalLlm = None,
    recipe: common.RecipeName = None,
    assignments: common.Assignments = None,
    json: common.Json = False,
) -> None:
    """Download what training will need, for a machine that will be offline."""
    from kgc_ray.cli import output
    from kgc_ray.io.load import load_graph
    from kgc_ray.pipeline.fetch import fetch_models
    from kgc_ray.pipeline.recipe import parse_assignments, read_overrides

    overrides = read_overrides(recipe, parse_assignments(assignments), method=method)
    output.print_result(
        {"graph": graph, "models": fetch_models(load_graph(graph, **graph_options), overrides, llm)}, as_json=json
    )


@add_graph_options()
def enrich_graph(
    graph_options: GraphOptions,
    graph: common.GraphName,
    llm: Annotated[str, Option(help=common.LLM_HELP)],
    out: Annotated[str, Option(help="The directory for the results. A rerun requests only the missing ones.")],
    llm_url: common.LlmUrl = None,
    relation_llm: common.RelationLlm = None,
    max_calls: common.MaxCalls = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Count calls and tokens, but make no call.")] = False,
    recipe: common.RecipeName = None,
    assignments: common.Assignments = None,
    workers: common.Workers = None,
    address: common.Address = None,
    json: common.Json = False,
) -> None:
    """Generate phrases for relations and their inverses, and a description of each query's answer, with an LLM."""
    from kgc_ray.cli import output
    from kgc_ray.io.load import load_graph
    from kgc_ray.pipeline.enrich import enrich
    from kgc_ray.pipeline.recipe import parse_assignments

    report = enrich(
        load_graph(graph, **graph_options),
        out,
        llm=llm,
        llm_url=llm_url,
        relation_llm=relation_llm,
        max_calls=max_calls,
        dry_run=dry_run,
        recipe=recipe,
        settings=parse_assignments(assignments),
        workers=workers,
        address=address,
    )
    if json:
        output.print_json(report.model_dump())
    else:
        output.print_enrichment(report, dry_run=dry_run)
    if report.has_many_failures and not dry_run:  # so that Ray reports the job as failed
        raise LlmError(f"{report.queries.failed:,} of {report.queries.prompts:,} queries failed. The rest are stored.")


@add_graph_options()
def collect_paths(
    graph_options: GraphOptions,
    graph: common.GraphName,
    out: Annotated[str, Option(help="The directory for the paths. A rerun collects only the missing ones.")],
    per_fact: Annotated[bool, Option("--per-fact", help="Query each training fact, with that fact masked.")] = False,
    recipe: common.RecipeName = None,
    assignments: common.Assignments = None,
    force: Annotated[bool, Option("--force", help="Replace paths of another graph or other settings.")] = False,
    workers: common.Workers = None,
    address: common.Address = None,
    json: common.Json = False,
) -> None:
    """Collect the likeliest paths around each query, and report how many answers they reach."""
    from kgc_ray.cli import output
    from kgc_ray.io.load import load_graph
    from kgc_ray.pipeline.collect import collect
    from kgc_ray.pipeline.recipe import parse_assignments

    options: dict[str, Any] = {"recipe": recipe, "workers": workers, "address": address, "force": force}
    result = collect(
        load_graph(graph, **graph_options), out, per_fact=per_fact, settings=parse_assignments(assignments), **options
    )
    output.print_result(result, as_json=json)


@add_graph_options()
def train_model(
    graph_options: GraphOptions,
    graph: Annotated[
        str,
        Argument(
            metavar="GRAPH", help="places, a benchmark's name, a file, a directory, s3://…, or a model to train again."
        ),
    ],
    out: Annotated[
        str | None, Option(help="The model directory to write.", show_default="a new directory in runs/")
    ] = None,
    method: common.Method = None,
    llm: common.OptionalLlm = None,
    llm_url: common.LlmUrl = None,
    relation_llm: common.RelationLlm = None,
    max_calls: common.MaxCalls = None,
    enrichment: Annotated[str | None, Option(help="A directory that `kgc enrich` wrote.")] = None,
    recipe: common.RecipeName = None,
    assignments: common.Assignments = None,
    seed: Annotated[int | None, Option(help="The random seed.", show_default="0")] = None,
    time_budget: Annotated[str | None, Option(help="Train for about this long, like 90s, 60m or 2h.")] = None,
    target_relations: Annotated[
        list[str] | None, Option("--target-relation", help="Train for and report on this relation. Repeatable.")
    ] = None,
    refit: Annotated[
        bool | None,
        Option(
            "--refit/--no-refit",
            help="For prediction, fit every signal again on all facts, or keep those of the training facts.",
            show_default="continue training the embeddings on all facts",
        ),
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace a finished model, or a run with other settings.")] = False,
    discard_updates: common.DiscardUpdates = False,
    workers: common.Workers = None,
    address: common.Address = None,
    json: common.Json = False,
) -> None:
    """Train a model, and evaluate it on the test facts. Running an interrupted command again resumes it."""
    from kgc_ray.cli import output
    from kgc_ray.io.load import load_graph
    from kgc_ray.pipeline.recipe import parse_assignments
    from kgc_ray.pipeline.retrain import find_model
    from kgc_ray.pipeline.runs import make_run_directory, resolve_persistent_directory
    from kgc_ray.pipeline.train import train
    from kgc_ray.pipeline.update_log import LOG_KEY, UpdateLog

    source = (None if graph_options else find_model(graph)) or load_graph(graph, **graph_options)
    directory = resolve_persistent_directory(out) if out else make_run_directory(graph)
    ranker = train(
        source,
        directory,
        method=method,
        llm=llm,
        llm_url=llm_url,
        relation_llm=relation_llm,
        max_calls=max_calls,
        enrichment=enrichment,
        recipe=recipe,
        settings=parse_assignments(assignments),
        seed=seed,
        time_budget=time_budget,
        target_relations=target_relations or None,
        refit=refit,
        workers=workers,
        address=address,
        force=force,
        discard_updates=discard_updates,
    )
    if json:
        result = ranker.manifest.model_dump(include={"cross_validation", "test", "test_without_llm_text", "training"})
        kept_updates = UpdateLog.model_validate(result["training"].pop(LOG_KEY, {})).count_changes()
        output.print_json({"model": str(directory)} | result | {"kept_updates": kept_updates})
    else:
        output.print_training_result(str(directory), ranker.manifest)


@add_graph_options("split_by")
def update_model(
    graph_options: GraphOptions,
    model: common.ModelPath,
    out: Annotated[str, Option(help="The model directory to write.")],
    facts: Annotated[
        str | None, Argument(metavar="[FACTS]", help="New facts, in any form that GRAPH may have.")
    ] = None,
    remove: Annotated[str | None, Option(metavar="FILE", help="Facts to remove, in the same forms.")] = None,
    corrections: Annotated[
        str | None, Option(metavar="FILE", help="The output of `kgc audit`, with its action column filled in.")
    ] = None,
    reviewed: Annotated[bool, Option("--reviewed", help="Apply the decisions that were made in the explorer.")] = False,
    force: Annotated[bool, Option("--force", help="Replace an existing model.")] = False,
    discard_updates: common.DiscardUpdates = False,
    json: common.Json = False,
) -> None:
    """Add, remove or correct facts, and add or merge entities, without training."""
    from kgc_ray.cli import output
    from kgc_ray.pipeline.update import OPTIONAL_COUNTS, update

    ranker = update(
        model,
        facts,
        out,
        remove=remove,
        corrections=corrections,
        reviewed=reviewed,
        force=force,
        discard_updates=discard_updates,
        **graph_options,
    )
    added = dict(ranker.manifest.updates[-1])
    counts = {name: added.pop(name, 0) for name in OPTIONAL_COUNTS}
    if json:
        output.print_json({"model": out, "added": added} | counts)
    else:
        output.print_summary({"model": out, "added": added} | {name: count for name, count in counts.items() if count})
