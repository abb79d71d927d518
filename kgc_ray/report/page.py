"""Renders the report of one or several models as one HTML file."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

import kgc_ray
from kgc_ray.errors import SettingsError
from kgc_ray.inference.model_directory import Model, read_model
from kgc_ray.inference.ranker import Ranker
from kgc_ray.isolation import isolate_from_caller, preserve_random_state
from kgc_ray.pipeline.load_model import accepts_llm, attach_llm
from kgc_ray.pipeline.output_file import OutputFile
from kgc_ray.pipeline.recipe import flatten_settings
from kgc_ray.pipeline.runs import resolve_persistent_directory
from kgc_ray.report import charts, weaknesses
from kgc_ray.report.model_report import ModelReport, build_model_report
from kgc_ray.storage import Directory, PathLike

_MAX_MODELS = 6  # models per report: the style sheet has one colour for each


@isolate_from_caller()
@preserve_random_state()
def write_report(
    models: PathLike | Sequence[PathLike],
    out: PathLike,
    sample: int = 1_000,
    llm: str | None = None,
    llm_url: str | None = None,
) -> dict[str, Any]:
    """Write a self-contained HTML report: metrics beside baselines, weak spots, calibration and signal ablations.

    Args:
        models: One model directory, or up to six to compare.
        out: The .html file to write.
        sample: Number of test facts to rank again, for the ablations, the misranked queries and the comparison.
        llm: The LLM for the models that can query one, as in `load_model`.
        llm_url: The URL of an OpenAI-compatible server for `llm`.

    Returns:
        `{"out": the path, "mrr": each model's MRR by name}`.
    """
    paths = [models] if isinstance(models, str | os.PathLike) else models
    directories = [resolve_persistent_directory(path) for path in paths]
    output_file = OutputFile(str(out))
    if Path(output_file.name).suffix.lower() not in (".html", ".htm"):
        raise SettingsError(f"A report is an HTML file. End the name of {output_file} in .html.")
    if not 0 < len(directories) <= _MAX_MODELS or sample < 1:
        raise SettingsError(f"A report takes from 1 to {_MAX_MODELS} models, and a sample of at least one fact.")
    # All models are loaded first, so that an invalid one fails before any evaluation. `pop` frees each after use.
    loaded_models = _load_models(directories, llm, llm_url)
    reports = [build_model_report(name, Ranker(loaded_models.pop(0)), sample) for name in _name_models(directories)]
    with output_file.open_for_writing() as output_path:
        output_path.write_bytes(_render_page(reports).encode())
    return {"out": str(output_file), "mrr": {report.name: round(report.evaluation.mrr, 4) for report in reports}}


def _load_models(directories: list[Directory], llm: str | None, llm_url: str | None) -> list[Model]:
    """Attach `llm` to the models that accept one. If none does, `attach_llm` rejects the option."""
    models = [read_model(directory) for directory in directories]
    any_accepts_llm = any(map(accepts_llm, models))
    return [attach_llm(model, llm, llm_url) if accepts_llm(model) or not any_accepts_llm else model for model in models]


def _name_models(directories: list[Directory]) -> list[str]:
    """Return the shortest path suffixes that distinguish `directories`."""
    paths = [Path(directory.path).parts for directory in directories]
    lengths = range(1, max(map(len, paths)))
    length = next((n for n in lengths if len({path[-n:] for path in paths}) == len(set(paths))), 1)
    return ["/".join(path[-length:]) for path in paths]


def _render_page(reports: list[ModelReport]) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        plot_area=charts,
        compare_mrr=weaknesses.compare_mrr,
        find_best_baseline=weaknesses.find_best_baseline,
        min_queries=weaknesses.MIN_QUERIES,
    )
    reliability = [[(bin_.probability, bin_.frequency) for bin_ in report.evaluation.calibration] for report in reports]
    return environment.get_template("page.html").render(
        models=reports,
        version=kgc_ray.__version__,
        relation_names={id_: name for report in reports for id_, name in report.relation_names.items()},
        reliability=charts.build_chart(reliability, unit_square=True),
        curves=_build_curve_charts(reports),
        settings=_collect_settings(reports),
    )


def _build_curve_charts(reports: list[ModelReport]) -> dict[str, charts.Chart]:
    """Return the training curves by title. Those of folds and refits, with a slash in their name, are omitted."""
    series: dict[str, list[charts.Points]] = {}
    for index, report in enumerate(reports):
        for network, curve in report.manifest.curves.items():
            for label, points in (("loss", curve.loss), ("validation MRR", curve.validation_mrr)):
                if points and "/" not in network:
                    series.setdefault(f"{network}: {label}", [[] for _ in reports])[index] = points
    return {title: charts.build_chart(lines) for title, lines in series.items()}


def _collect_settings(reports: list[ModelReport]) -> dict[str, list[Any]]:
    """Return each model's value by setting name: one model's non-empty settings, or those in which several differ."""
    model_settings = []
    for report in reports:
        groups = (report.manifest.get_method().settings_key, "method", "seed", "time_budget")
        flattened = flatten_settings(report.manifest.settings)
        model_settings.append({name: value for name, value in flattened if name.partition(".")[0] in groups})
    rows = {
        name: [settings[name] for settings in model_settings]
        for name in model_settings[0]
        if all(name in settings for settings in model_settings)
    }
    if len(reports) == 1:
        return {name: values for name, values in rows.items() if values[0] not in (None, "")}
    return {name: values for name, values in rows.items() if len(set(map(str, values))) > 1}
