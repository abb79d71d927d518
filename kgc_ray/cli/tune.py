"""The command that searches a method's settings."""

import shlex
from typing import TYPE_CHECKING, Annotated

from typer import Option

from kgc_ray.cli import options as common
from kgc_ray.cli.graph_options import GraphOptions, add_graph_options

if TYPE_CHECKING:
    from kgc_ray.pipeline.tune_results import TuningResult

_MAX_PRINTED_TRIALS = 10  # the best ones; trials.csv has all


@add_graph_options()
def tune_settings(
    graph_options: GraphOptions,
    graph: common.GraphName,
    out: Annotated[str, Option(help="The directory for best.yaml and trials.csv. A rerun resumes its search.")],
    trials: Annotated[
        int | None, Option(min=1, help="Total number of trials.", show_default="20, or no limit with --time-budget")
    ] = None,
    seeds: Annotated[
        int, Option(min=1, help="Train the best settings and the defaults again with this many seeds, if above 1.")
    ] = 1,
    time_budget: Annotated[str | None, Option(help="Search for about this long, like 90s, 60m or 2h.")] = None,
    space: Annotated[
        str | None,
        Option(metavar="FILE", help="YAML with each setting's values or range.", show_default="the method's"),
    ] = None,
    early_stopping: Annotated[bool, Option(help="Train each trial briefly first, and stop the poor ones.")] = True,
    method: common.Method = None,
    recipe: common.RecipeName = None,
    assignments: common.Assignments = None,
    target_relations: Annotated[
        list[str] | None, Option("--target-relation", help="Tune for this relation. Repeat it for several.")
    ] = None,
    enrichment: Annotated[str | None, Option(help="A directory that `kgc enrich` wrote.")] = None,
    seed: Annotated[int | None, Option(help="The random seed.", show_default="0")] = None,
    force: Annotated[bool, Option("--force", help="Discard the search in --out and start again.")] = False,
    workers: Annotated[int | None, Option(min=1, help="Number of trials that run at a time.")] = None,
    address: common.Address = None,
    json: common.Json = False,
) -> None:
    """Search a method's settings on the validation facts, and write the best recipe and a table of trials."""
    from kgc_ray.cli import output
    from kgc_ray.io.load import load_graph
    from kgc_ray.pipeline.recipe import parse_assignments
    from kgc_ray.pipeline.tune import tune

    result = tune(
        load_graph(graph, **graph_options),
        out,
        trials=trials,
        seeds=seeds,
        time_budget=time_budget,
        space=space,
        early_stopping=early_stopping,
        method=method,
        recipe=recipe,
        settings=parse_assignments(assignments),
        target_relations=target_relations,
        enrichment=enrichment,
        seed=seed,
        workers=workers,
        address=address,
        force=force,
    )
    if json:
        output.print_json(result.model_dump())
    else:
        _print_result(result)
        note = ", with the same input options" if graph_options or enrichment else ""
        print(f"Train with it{note}: kgc train {shlex.quote(graph)} --recipe {shlex.quote(result.recipe)}")


def _print_result(result: "TuningResult") -> None:
    from kgc_ray.cli import output

    trials = [trial for trial in result.trials if trial.seed == result.trials[0].seed]
    trials.sort(key=lambda trial: (len(trial.mrrs), trial.mrrs[-1:]), reverse=True)
    rows = [
        [
            str(trial.number),
            trial.status,
            f"{trial.fractions[len(trial.mrrs) - 1]:.0%}" if trial.mrrs else "",
            f"{trial.mrrs[-1]:.4f}" if trial.mrrs else "",
            " ".join(f"{name.rpartition('.')[2]}={value}" for name, value in trial.settings.items()) or "the defaults",
        ]
        for trial in trials[:_MAX_PRINTED_TRIALS]
    ]
    output.print_table(["trial", "status", "training", "validation MRR", "settings"], rows)
    if seeds := result.seeds:
        for label, summary in (
            (f"Trial {seeds.trial}", seeds.tuned),
            ("Defaults", seeds.defaults),
            ("Gain", seeds.gain),
        ):
            interval = "95% interval {:.4f} to {:.4f}".format(*summary.interval)
            print(f"{label}, mean of {len(summary.values)} seeds: {summary.mean:.4f} ({interval})")
    print(
        f"Best: trial {result.best_trial}, validation MRR {result.validation_mrr:.4f} "
        f"(defaults {result.default_validation_mrr:.4f})\nTrials: {result.table}\nRecipe: {result.recipe}"
    )
