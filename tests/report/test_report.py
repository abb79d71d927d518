"""The HTML report."""

import json
import re
import shutil

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import kgc_ray
from kgc_ray.report.charts import build_chart
from kgc_ray.report.model_report import build_model_report
from tests.helpers import write_tsv


def test_report_compares_models_of_every_method(fused_directory, model_directory, cosign_directory, kgc, tmp_path):
    models = (fused_directory, model_directory, cosign_directory)
    result = kgc("report", *models, "--out", tmp_path / "r.html", "--sample", 15, "--json").json
    page, manifests = (tmp_path / "r.html").read_text(), [kgc_ray.load_model(model).manifest for model in models]
    assert list(result["mrr"].values()) == [round(manifest.test.mrr, 4) for manifest in manifests]
    for manifest in manifests:
        assert "{:.3f}\u2013{:.3f}".format(*manifest.test.intervals["mrr"]) in page
        assert sum(metrics.queries for metrics in manifest.test.by_degree.values()) == manifest.test.queries
    for title in ("embedding: loss", "kermit: validation MRR", "generator: loss", "<td>paths<", "<td>fallback<"):
        assert title in page
    assert page.count("Misranked queries of") == 3
    assert page.count("the combiner is fitted again") == 1  # only the fused model has an ablation
    assert "different graphs" not in page
    assert not re.search(r"<script|<link|src=|href=|url\(|nan\b", page)


def test_stored_metrics_without_baselines_get_those_of_the_same_queries(fused_directory, fused, tmp_path):
    model = shutil.copytree(fused_directory, tmp_path / "model")
    manifest = json.loads((model / "manifest.json").read_text())
    manifest["test"].pop("baselines", None)
    (model / "manifest.json").write_text(json.dumps(manifest))
    evaluation = build_model_report("old", kgc_ray.load_model(model), 5).evaluation
    assert evaluation.mrr == fused.manifest.test.mrr
    assert evaluation.baselines == fused.evaluate().baselines != {}


def test_report_ranks_only_the_target_relations(fused_directory, tmp_path):
    model = shutil.copytree(fused_directory, tmp_path / "model")
    manifest = json.loads((model / "manifest.json").read_text())
    manifest["settings"]["target_relations"] = ["part_of"]
    (model / "manifest.json").write_text(json.dumps(manifest | {"test": None, "cross_validation": manifest["test"]}))
    report = build_model_report("target", kgc_ray.load_model(model), 10)
    assert {relation for _, relation, _, _ in report.ranks} == report.evaluation.by_relation.keys() == {"part_of"}
    assert np.mean(1 / np.array([*report.ranks.values()])) == pytest.approx(report.evaluation.mrr)
    kgc_ray.write_report(model, tmp_path / "r.html", sample=10)
    page = (tmp_path / "r.html").read_text()
    assert "trained to predict <b><bdi>part of<" in page
    assert f"other queries: MRR <b>{manifest['test']['mrr']:.3f}<" in page


def test_report_of_a_temporal_graph_has_baselines(temporal_directory, tmp_path):
    kgc_ray.write_report(temporal_directory, tmp_path / "r.html", sample=5)
    page = (tmp_path / "r.html").read_text()
    assert "at the same time" in page
    assert "of the best baseline" in page


def test_unused_llm_is_rejected(fused_directory, model_directory, kgc, tmp_path):
    assert (
        "no use for --llm"
        in kgc("report", fused_directory, model_directory, "--out", tmp_path / "r.html", "--llm", "hf:x").err
    )


def test_graph_text_is_escaped_and_an_updated_model_is_reevaluated(fused, model_directory, tmp_path):
    markup_names = [(id_, "<b>bold</b>") for id_ in fused.graph.entities.ids]
    updated = kgc_ray.update(
        model_directory,
        [("x", "part_of", "y")],
        tmp_path / "<i>",
        entities=write_tsv(tmp_path / "names.tsv", markup_names),
    )
    result = kgc_ray.write_report([tmp_path / "<i>", model_directory], tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert result["mrr"]["<i>"] == round(updated.evaluate().mrr, 4)
    assert "&lt;b&gt;bold" in page
    assert "<b>bold" not in page
    assert "<i>" not in page
    assert "different graphs" in page


def test_tensorboard_reads_the_curves(model_directory, ranker):
    events, curve = EventAccumulator(str(model_directory / "logs/kermit")).Reload(), ranker.manifest.curves["kermit"]
    assert [event.value for event in events.Scalars("loss")] == pytest.approx([loss for _, loss in curve.loss])
    validations = ranker.manifest.training["validations"]
    assert [event.step for event in events.Scalars("validation_mrr")] == [
        validation["step"] for validation in validations
    ]
    assert curve.loss[0][1] > curve.loss[-1][1]


@pytest.mark.parametrize("points", [[(1, 0.0)], [(1, 5.0), (2, 5.0)], [(60, 14.2), (6_000, -0.3)]])
def test_chart_axes_span_all_points(points):
    chart = build_chart([points])
    for x, y in chart.lines[0]:
        assert chart.x_ticks[0][0] <= x <= chart.x_ticks[-1][0]
        assert chart.y_ticks[-1][0] <= y <= chart.y_ticks[0][0]
