"""Commands that use a trained model."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from kgc_ray.cli import options as common
from kgc_ray.cli.graph_options import GraphOptions, add_graph_options
from kgc_ray.errors import SettingsError


@add_graph_options()
def evaluate_model(
    graph_options: GraphOptions,
    model: common.ModelPath,
    split: Literal["valid", "test"] = "test",
    direction: Literal["head", "tail", "both"] = "both",
    graph: Annotated[str | None, Option(help="Evaluate on this graph instead of the model's.")] = None,
    signal: Annotated[str | None, Option(help="Rank by one signal of the model alone.")] = None,
    sample: Annotated[int | None, Option(min=1, help="Rank a random sample of this many facts.")] = None,
    relations: common.Relations = None,
    types: common.AnswerTypes = None,
    baselines: Annotated[bool, Option("--baselines", help="Also rank by degree and by common neighbours.")] = False,
    llm: common.OptionalLlm = None,
    llm_url: common.LlmUrl = None,
    llm_text: Annotated[bool, Option(help="Use the LLM text that is stored with the model.")] = True,
    json: common.Json = False,
) -> None:
    """Rank held-out facts, and report filtered MRR and Hits."""
    from kgc_ray.cli import output
    from kgc_ray.io.load import load_graph
    from kgc_ray.pipeline.load_model import load_model

    if graph_options and not graph:
        raise SettingsError("--entities and the options for reading files apply to --graph, which is missing.")
    ranker = load_model(model, llm=llm, llm_url=llm_url, llm_text=llm_text)
    evaluation = ranker.evaluate(
        split,
        direction,
        load_graph(graph, **graph_options) if graph else None,
        signal,
        sample,
        relations=relations or None,
        types=types or None,
        baselines=baselines,
    )
    if json:
        output.print_json(evaluation.model_dump())
    else:
        output.print_evaluation(evaluation, by_relation=True)


@add_graph_options("entities", "properties", "negatives", "split_by")
def predict_answers(
    graph_options: GraphOptions,
    model: common.ModelPath,
    head: Annotated[str | None, Option(help="An id or name. Predicts its tails.")] = None,
    tail: Annotated[str | None, Option(help="An id or name. Predicts its heads.")] = None,
    relation: Annotated[str | None, Option(help="An id or name.")] = None,
    time: Annotated[str | None, Option(help="The day, on a graph with times: 2014-05-13.")] = None,
    top: Annotated[int, Option(min=1, help="Maximum number of answers.")] = 10,
    include_known: Annotated[bool, Option("--include-known", help="Also list known answers, and mark them.")] = False,
    context: common.Context = "all",
    types: common.AnswerTypes = None,
    candidates: Annotated[Path | None, Option(help="Only answers from this list: one id or name per line.")] = None,
    evidence_types: common.EvidenceTypes = None,
    evidence_relations: common.EvidenceRelations = None,
    queries: Annotated[Path | None, Option(help="A table of queries, each with an empty head or tail.")] = None,
    out: Annotated[str | None, Option(help="The output for --queries: .jsonl, .tsv, .csv or .parquet.")] = None,
    llm: common.OptionalLlm = None,
    llm_url: common.LlmUrl = None,
    json: common.Json = False,
) -> None:
    """Predict the missing end of a fact, or the relation between two entities."""
    is_single_query = (relation or (head and tail)) and not (queries or out)
    if not is_single_query and not (queries and out and not (head or tail or relation or time)):
        raise SettingsError(
            "Give either --relation with --head or --tail, --head with --tail, or --queries with --out."
        )
    if head and tail and (types or candidates):
        raise SettingsError(
            "--type and --candidates filter entities, and --head with --tail predicts relations. Leave them out."
        )

    from kgc_ray.cli import output
    from kgc_ray.inference.fact_files import read_candidates
    from kgc_ray.pipeline.load_model import load_model

    ranker = load_model(model, llm=llm, llm_url=llm_url)
    options: dict[str, Any] = {"top": top, "include_known": include_known, "context": context} | _get_evidence_options(
        evidence_types, evidence_relations
    )
    if types:
        options["types"] = types
    if candidates:
        options["candidates"] = read_candidates(ranker.graph.entities, candidates, graph_options.get("encoding"))
    if queries and out:
        from kgc_ray.pipeline.discover import predict_to_file

        output.print_result(predict_to_file(ranker, queries, out, options, graph_options), as_json=json)
        return
    prediction = (
        ranker.predict_relations(head, tail, time=time, relations=[relation] if relation else None, **options)
        if head and tail
        else ranker.predict(head=head, tail=tail, relation=str(relation), time=time, **options)
    )
    if json:
        output.print_json(prediction.model_dump())
    else:
        output.print_prediction(prediction)


@add_graph_options("entities", "properties", "negatives", "split_by")
def score_facts(
    graph_options: GraphOptions,
    model: common.ModelPath,
    facts: Annotated[Path, Argument(metavar="FACTS", help="A table of heads, relations and tails.")],
    out: common.FactsOut,
    context: common.Context = "all",
    evidence_types: common.EvidenceTypes = None,
    evidence_relations: common.EvidenceRelations = None,
    llm: common.OptionalLlm = None,
    llm_url: common.LlmUrl = None,
    json: common.Json = False,
) -> None:
    """Compute the probability of each given fact."""
    from kgc_ray.cli import output
    from kgc_ray.pipeline.discover import score_file

    options = {"context": context} | _get_evidence_options(evidence_types, evidence_relations)
    output.print_result(score_file(model, facts, out, llm, llm_url, graph_options, **options), as_json=json)


def discover_facts(
    model: common.ModelPath,
    out: common.FactsOut,
    top: Annotated[int, Option(min=1, help="Maximum number of facts.")] = 1_000,
    context: common.Context = "all",
    relations: common.Relations = None,
    head_types: Annotated[list[str] | None, Option("--head-type", help="Only heads of this type. Repeatable.")] = None,
    tail_types: Annotated[list[str] | None, Option("--tail-type", help="Only tails of this type. Repeatable.")] = None,
    candidates: Annotated[Path | None, Option(help="Only facts with these entities: one id or name per line.")] = None,
    encoding: common.Encoding = None,
    include_implied: Annotated[bool, Option("--include-implied", help="Also facts that transitivity implies.")] = False,
    evidence_types: common.EvidenceTypes = None,
    evidence_relations: common.EvidenceRelations = None,
    max_queries: Annotated[int | None, Option(min=1, help="Maximum queries to score.", show_default="60000")] = None,
    llm: common.OptionalLlm = None,
    llm_url: common.LlmUrl = None,
    workers: common.Workers = None,
    address: common.Address = None,
    json: common.Json = False,
) -> None:
    """Find the likeliest missing facts of the whole graph."""
    from kgc_ray.cli import output
    from kgc_ray.pipeline.discover import discover_to_file

    filters = {"relations": relations or None, "head_types": head_types or None, "tail_types": tail_types or None}
    result = discover_to_file(
        model,
        out,
        candidates,
        encoding,
        workers,
        address,
        llm,
        llm_url,
        top=top,
        context=context,
        max_queries=max_queries,
        include_implied=include_implied,
        **filters,
        **_get_evidence_options(evidence_types, evidence_relations),
    )
    output.print_result(result, as_json=json)


def export_model(
    model: common.ModelPath,
    out: Annotated[str, Option(help="The file to write: .parquet, .jsonl, .tsv or .csv; with --facts also .nt, .ttl.")],
    facts: Annotated[bool, Option("--facts", help="Write the model's facts instead of vectors.")] = False,
    signal: Annotated[
        str | None, Option(help="The signal whose vectors to write.", show_default="the first that has any")
    ] = None,
    context: common.Context = "all",
    json: common.Json = False,
) -> None:
    """Write each entity's vector with its id, or the model's facts."""
    from kgc_ray.cli import output
    from kgc_ray.pipeline.export import export

    output.print_result(export(model, out, signal, context, facts=facts), as_json=json)


def report_models(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="One model, or several to compare.")],
    out: Annotated[str, Option(help="The .html file to write.")],
    sample: Annotated[int, Option(min=1, help="Test facts to rank again, for ablations and comparisons.")] = 1_000,
    llm: common.OptionalLlm = None,
    llm_url: common.LlmUrl = None,
    json: common.Json = False,
) -> None:
    """Write a self-contained HTML report of a model's metrics, training curves and misranked queries."""
    from kgc_ray.cli import output
    from kgc_ray.report.page import write_report

    output.print_result(write_report(models, out, sample, llm, llm_url), as_json=json)


def _get_evidence_options(types: list[str] | None, relations: list[str] | None) -> dict[str, Any]:
    return {"evidence_types": types or None, "evidence_relations": relations or None}
