"""Training the fused ranker: accuracy, leakage, resuming and planning."""

import shutil

import numpy as np
import pytest
import torch

import kgc_ray
from kgc_ray.errors import SettingsError
from kgc_ray.graph.summary import count_common_facts
from kgc_ray.models.fused import fit
from kgc_ray.models.fused.combiner import MEMBER_COUNT
from kgc_ray.models.fused.combiner_task import CombinerTask
from kgc_ray.models.fused.plan import estimate_plan_flops, make_plan
from kgc_ray.models.fused.query_sets import build_query_sets
from kgc_ray.models.fused.settings import FusionSettings
from kgc_ray.models.fused.signals import get_signal_class
from tests.helpers import QUICK_FUSED, list_fact_ids, make_graph, make_random_graph, write_tsv


def score_validation_queries(model, context="train"):
    return model.get_scorer(context).score_all(model.graph.valid.to_queries()[0])


def test_fused_is_the_default_and_outperforms_each_signal(fused):
    assert fused.manifest.method == "fused"
    assert fused.manifest.test == fused.evaluate()
    signal_mrrs = {name: fused.evaluate(signal=name).mrr for name in fused.manifest.training["signals"]}
    assert fused.manifest.test.mrr > max(signal_mrrs.values()), signal_mrrs
    with pytest.raises(SettingsError, match="available: constants"):
        fused.evaluate(signal="time")


def test_only_applicable_signals_are_used(fused, temporal_ranker):
    assert {"text", "words", "projection"} < set(fused.manifest.training["signals"])
    assert set(temporal_ranker.manifest.training["signals"]) - set(fused.manifest.training["signals"]) == {
        "time",
        "temporal-embedding",
    }
    assert not {"text", "words"} & set(temporal_ranker.manifest.training["signals"])
    assert temporal_ranker.manifest.test.mrr > 0.7 > 0.4 > temporal_ranker.evaluate(signal="priors").mrr


def test_zero_shot_relation_is_ranked_by_its_name(zero_shot):
    graph = zero_shot.graph
    assert not graph.train.relation_sizes[graph.test.relations].any()
    assert zero_shot.evaluate(direction="tail").hits_at_10 > 0.5 > 3 * 10 / len(graph.entities)


def test_random_graph_gives_random_mrr_and_low_probabilities(tmp_path):
    graph = make_random_graph(0, entities=300, facts=4_000)
    model = kgc_ray.train(graph, tmp_path / "m", settings=QUICK_FUSED)
    random_mrr = np.mean(1 / np.arange(1, 301))
    assert model.manifest.test.mrr == pytest.approx(random_mrr, abs=0.012)
    assert model.evaluate("valid").mrr == pytest.approx(random_mrr, abs=0.012)
    queries = [{"head": head, "relation": relation} for head, relation, _ in list_fact_ids(graph, graph.test[:50])]
    assert max(answer.probability for prediction in model.predict_many(queries) for answer in prediction.answers) < 0.03
    assert model.discover(1)[0].probability < 0.03


@pytest.mark.parametrize("facts", [66, 200])
def test_a_tiny_graph_trains_with_the_defaults(facts, tmp_path):
    graph = make_random_graph(1, entities=facts // 3, relations=2, facts=facts + 4)
    model = kgc_ray.train(graph, tmp_path / "m", settings={"embedding_epochs": 2})
    answers = model.predict(head="e0", relation="r0", top=1_000, include_known=True).answers
    assert len(answers) == len(graph.entities)
    assert all(0 <= answer.probability <= 1 for answer in answers)


def test_replacing_the_test_file_changes_no_score_or_probability(fused, europe_directory, tmp_path):
    modified = shutil.copytree(europe_directory, tmp_path / "modified")
    write_tsv(modified / "test.tsv", [(t, r, h) for h, r, t in list_fact_ids(fused.graph, fused.graph.test[:5])])
    retrained = kgc_ray.train(modified, tmp_path / "m", settings=QUICK_FUSED)
    assert torch.equal(score_validation_queries(retrained), score_validation_queries(fused))
    query = {"head": "Lisbon", "relation": "part of", "context": "train"}
    assert retrained.predict(**query) == fused.predict(**query)


def test_no_query_set_has_its_answers_in_its_context(zero_shot):
    graph = zero_shot.graph.drop_test_split()
    signal_set = zero_shot.get_scorer("train").signal_set
    folds = []
    query_sets = build_query_sets(graph, signal_set, lambda _, fold: folds.append(fold) or signal_set, 2, 1.0, 0)
    assert len(query_sets) > 1 + len(folds) == 3
    assert not any(count_common_facts(fold.train.facts, fold.valid) for fold in folds)
    for query_set in query_sets:
        known = query_set.context_graph.get_answers(query_set.queries)
        assert not any(set(known[row]) & set(query_set.answers[row]) for row in range(len(known)))


def test_no_member_trains_on_its_held_out_queries():
    examples = {"features": np.zeros((40, 3, 2), np.float16), "held_out_member": np.arange(40) % MEMBER_COUNT}
    task = CombinerTask(examples, 2, 0)
    for member, rows in enumerate(task.sample_rows(0)):
        assert set(rows) == set(np.flatnonzero(examples["held_out_member"] != member))


def test_resumed_run_reuses_its_signals_and_equals_an_uninterrupted_one(fused, europe, tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(fit, "fit_combiner", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            kgc_ray.train(europe, tmp_path / "m", settings=QUICK_FUSED)
    assert not (tmp_path / "m").exists()
    monkeypatch.setattr(get_signal_class("paths"), "fit", raise_interrupt)
    assert torch.equal(
        score_validation_queries(kgc_ray.train(europe, tmp_path / "m", settings=QUICK_FUSED)),
        score_validation_queries(fused),
    )


def test_refit_changes_context_all_and_not_the_test_metrics(fused, europe, tmp_path):
    unchanged, refitted = (
        kgc_ray.train(europe, tmp_path / str(refit), settings=QUICK_FUSED, refit=refit) for refit in (False, True)
    )
    assert [model.manifest.training["refit"] for model in (unchanged, fused, refitted)] == ["none", "continued", "full"]
    assert not any("refitted" in name for name in unchanged.manifest.file_sizes)
    assert {name for name in fused.manifest.file_sizes if "refitted" in name} == {
        "fused/refitted/embedding.safetensors",
        "fused/refitted/projection.safetensors",
    }
    queries, answers = europe.test.to_queries()

    def compute_mean_log_prob(model, signal):
        log_probs = model.get_scorer("all").signals[signal].score_all(queries).log_softmax(dim=1)
        return log_probs[np.arange(len(answers)), answers].mean()

    for model in (fused, refitted):
        assert model.manifest.test == unchanged.manifest.test
        assert torch.equal(score_validation_queries(model), score_validation_queries(unchanged))
        for signal in ("embedding", "projection"):
            assert compute_mean_log_prob(model, signal) > compute_mean_log_prob(unchanged, signal)
    with pytest.raises(SettingsError, match="refit is for --method fused"):
        kgc_ray.train(europe, tmp_path / "k", method="kermit", refit=True)


def test_relations_without_training_facts_are_refitted_from_scratch(zero_shot):
    assert zero_shot.manifest.training["refit"] == "full"


def test_the_recorded_validation_mrr_is_that_of_evaluate(fused):
    assert fused.manifest.training["validation_mrr"] == fused.evaluate("valid").mrr


def test_effort_grows_with_the_budget():
    graph = kgc_ray.load_graph("places").drop_test_split()
    settings = FusionSettings()
    default_flops = estimate_plan_flops(graph, settings, make_plan(graph, settings, {"text"}, None))
    plans = {factor: make_plan(graph, settings, {"text"}, default_flops * factor) for factor in (0.5, 2)}
    assert plans[0.5].effort < 1 < plans[2].effort
    assert all(estimate_plan_flops(graph, settings, plan) <= default_flops * factor for factor, plan in plans.items())


def test_a_short_budget_ranks_a_sample_of_the_test_facts(europe, tmp_path, monkeypatch):
    monkeypatch.setattr("kgc_ray.models.fused.plan._MIN_TEST_FACTS", 7)
    settings = {"without": "text,projection,wording,embedding,words"}
    test = kgc_ray.train(europe, tmp_path / "m", time_budget=0.001, settings=settings).manifest.test
    assert test.queries == 14
    assert f"7 of the {len(europe.test)} test facts" in test.protocol


def test_a_long_budget_enables_kermit(fused_with_kermit, fused):
    assert "kermit" in fused_with_kermit.manifest.training["signals"]
    assert fused_with_kermit.manifest.training["kermit_steps"] == 8
    assert "kermit" not in fused.manifest.training["signals"]


def test_kermit_model_is_used_unless_it_was_trained_on_held_out_facts(europe, model_directory, ranker, tmp_path):
    settings = QUICK_FUSED | {"kermit_model": str(model_directory)}
    model = kgc_ray.train(europe, tmp_path / "m", settings=settings)
    queries, _ = europe.test.to_queries()
    assert torch.equal(
        model.get_scorer("train").models["kermit"].score_all(queries), ranker.get_scorer("train").score_all(queries)
    )
    rows = list_fact_ids(europe, europe.train.facts)
    with pytest.raises(SettingsError, match="was trained on 10 of this graph's valid facts"):
        kgc_ray.train(make_graph(rows[10:], rows[:10]), tmp_path / "leaky", settings=settings)


def test_signals_can_be_excluded(tmp_path):
    graph = make_random_graph(0)
    model = kgc_ray.train(graph, tmp_path / "m", settings=QUICK_FUSED | {"without": "embedding, paths"})
    assert model.manifest.training["signals"] == ["constants", "neighbours", "priors", "regression"]
    with pytest.raises(SettingsError, match="no signal path\\. The signals are"):
        kgc_ray.train(graph, tmp_path / "n", settings={"without": "path"})
