"""End-to-end COSIGN runs and `kgc collect`."""

import json
import re

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import kgc_ray
from benchmarks.mock_llm_server import MODEL, make_completion
from kgc_ray.errors import LlmError, SettingsError
from kgc_ray.llm.online_client import OnlineLlmClient
from kgc_ray.llm.settings import LlmConfig, LlmSettings
from kgc_ray.models.cosign import module_training, training
from kgc_ray.models.cosign.collector import Collector
from kgc_ray.models.cosign.examples import MaskedQueries
from kgc_ray.models.cosign.generator import Generator, GeneratorInputs
from kgc_ray.models.cosign.llm_reranker import LlmReranker
from kgc_ray.models.cosign.plan import ExampleSplit, Plan
from kgc_ray.models.cosign.settings import CosignSettings
from kgc_ray.pipeline.recipe import list_recipe_names, read_overrides, resolve_recipe
from tests.helpers import list_fact_ids, make_temporal_graph
from tests.pretrained_models import SMOL_LM, T5_SMALL


def compute_scores(ranker, count=10):
    return ranker.get_scorer("train").score_all(ranker.graph.valid.sample(count).to_queries()[0])


def test_a_run_records_its_sample_sizes_and_gives_paths_as_evidence(cosign, cosign_directory, kgc):
    record = cosign.manifest.training
    assert record["examples"] == {
        "collector": 48,
        "organizer": 0,
        "generator": 96,
        "available": 2 * len(cosign.graph.train.facts),
    }
    assert record["recall"]["neighbourhood"] >= record["recall"]["pruned"] >= record["recall"]["kept"] > 0.2
    assert cosign.manifest.test.queries == 30
    assert f"15 of the {len(cosign.graph.test)} test facts" in cosign.manifest.test.protocol
    assert kgc("evaluate", cosign_directory, "--sample", 15, "--json").json["mrr"] == pytest.approx(
        cosign.manifest.test.mrr
    )
    assert kgc("evaluate", cosign_directory, "--signal", "fallback", "--json").json["mrr"] > 0.2
    answers = kgc("predict", cosign_directory, "--head", "Lisbon", "--relation", "part of", "--json").json["answers"]
    assert any(path["text"].startswith("Lisbon") for answer in answers for path in answer["evidence"])


@pytest.mark.parametrize("example_count", [20, 10**9])
def test_no_module_preprocesses_a_query_or_fact_that_it_was_trained_on(example_count, europe):
    examples = MaskedQueries.from_training_facts(europe, 0)
    split = ExampleSplit.from_plan(
        examples,
        Plan(collector=example_count, organizer=example_count, generator=example_count, test=1, calibration=1),
        CosignSettings(),
    )
    keys = examples.queries.encode_keys(len(europe.relations))
    for training_rows, scored_rows in [*split.collector_folds, (split.organizer_rows, split.generator_rows)]:
        assert min(len(training_rows), len(scored_rows)) >= 20
        assert not set(keys[training_rows]) & set(keys[scored_rows])
        assert not set(examples.facts[training_rows]) & set(examples.facts[scored_rows])
    assert len(split.collector_folds) == (1 if example_count == 20 else 3)
    assert sorted(np.concatenate([rows for _, rows in split.collector_folds])) == sorted(
        [*split.organizer_rows, *split.generator_rows]
    )


@pytest.mark.parametrize("stage", ["Scoring paths", "generator"])
def test_an_interrupted_run_resumes_to_the_same_model(stage, europe, quick_cosign, cosign, tmp_path, monkeypatch, logs):
    def interrupt_after(module, name):
        original = getattr(module, name)

        def call_and_interrupt(*arguments):
            result = original(*arguments)
            if stage in [argument for argument in arguments if isinstance(argument, str)]:
                raise KeyboardInterrupt
            return result

        patch.setattr(module, name, call_and_interrupt)

    with monkeypatch.context() as patch:
        interrupt_after(training, "map_to_shards")
        interrupt_after(module_training, "_train_and_save")
        with pytest.raises(KeyboardInterrupt):
            kgc_ray.train(europe, tmp_path / "model", settings=quick_cosign)
    monkeypatch.setattr(Collector, "build_task", None)  # fails if the collector is trained again
    assert torch.equal(
        compute_scores(kgc_ray.train(europe, tmp_path / "model", settings=quick_cosign)), compute_scores(cosign)
    )


def test_other_test_facts_change_no_score(europe, quick_cosign, cosign, tmp_path):
    other = type(europe)(europe.train, europe.valid, europe.test[:3], {}, europe.listed_entity_count)
    assert torch.equal(
        compute_scores(kgc_ray.train(other, tmp_path / "model", settings=quick_cosign)), compute_scores(cosign)
    )


@pytest.mark.parametrize("recipe", ["no-collector", "no-context", "nll-only", "no-prefix-constraint"])
def test_each_ablation_gives_another_model(recipe, europe, quick_cosign, cosign, tmp_path):
    ranker = kgc_ray.train(europe, tmp_path / "model", recipe=recipe, settings=quick_cosign)
    assert not torch.allclose(compute_scores(ranker), compute_scores(cosign))
    assert (ranker.get_scorer("train").collector is None) == (recipe in ("no-collector", "no-context"))


def test_the_unguided_generator_learns_to_read_its_context(quick_cosign, tmp_path):
    """Only the context tells who returned a visit."""
    settings = quick_cosign | {"t5": T5_SMALL, "decoding": "constrained", "kept_paths": 1, "context": "pruned"}
    settings |= {"generator.examples": 160, "generator.batch_size": 8, "test_facts": 25, "calibration_queries": 2}
    assert kgc_ray.train(make_temporal_graph(0), tmp_path / "model", settings=settings).manifest.test.hits_at_1 > 0.4


def respond_as_teacher(body):
    """The first attempt omits the answer."""
    answer = body["messages"][-1]["content"].rpartition("Answer: ")[2]
    return make_completion(json.dumps({"passage": f"The paths lead to {answer if body['seed'] else '…'}."}))


def test_the_generator_trains_on_the_organizer_s_passages(europe, quick_cosign, server, tmp_path, monkeypatch):
    server.fault = respond_as_teacher
    recorded_inputs = []
    build_task = Generator.build_task

    def record_inputs(generator, context, inputs, *arguments):
        recorded_inputs.append(inputs)
        return build_task(generator, context, inputs, *arguments)

    monkeypatch.setattr(Generator, "build_task", record_inputs)
    settings = quick_cosign | {"organizer.examples": 60, "passage_tokens": 10, "organizer.learning_rate": 1e-2}
    ranker = kgc_ray.train(europe, tmp_path / "model", llm=f"openai:{MODEL}", llm_url=server.url, settings=settings)
    stats = ranker.manifest.training["teacher"]
    scorer = ranker.get_scorer("train")
    inputs = recorded_inputs[0]
    assert 10 < stats["done"] == stats["prompts"] == server.calls / 2
    passages = scorer.organizer.generate_passages(scorer.context.input_builder, inputs.examples.queries, inputs.paths)
    assert len(passages.values)
    assert np.array_equal(passages.values, inputs.passages.values)


def test_a_teacher_that_never_names_the_answer_stops_the_run(europe, quick_cosign, server, tmp_path):
    settings = quick_cosign | {"organizer.examples": 20, "context": "pruned"}
    with pytest.raises(LlmError, match="does not name the answer"):
        kgc_ray.train(europe, tmp_path / "model", llm=f"openai:{MODEL}", llm_url=server.url, settings=settings)


def test_the_untrained_variant_ranks_by_the_llm_s_scores(europe, quick_cosign, model_directory, server, tmp_path):
    def score_last_candidate_highest(body):
        count = len(re.findall(r"^\d+\. To ", body["messages"][-1]["content"], re.MULTILINE))
        return make_completion(json.dumps({"scores": [1] * (count - 1) + [9]}))

    server.fault = score_last_candidate_highest
    llm = {"llm": f"openai:{MODEL}", "llm_url": server.url}
    settings = quick_cosign | {"least_chance": 0, "kept_paths": 3}
    kgc_ray.train(europe, tmp_path / "model", recipe="untrained+no-collector+no-organizer", settings=settings, **llm)
    best = kgc_ray.load_model(tmp_path / "model", **llm).predict(head="Lisbon", relation="part of").answers[0]
    assert f"3. To {best.name}:" in server.prompts[-1]
    with pytest.raises(SettingsError, match="--llm"):
        kgc_ray.load_model(tmp_path / "model").predict(head="Lisbon", relation="part of")
    assert not list(tmp_path.glob("model/cosign/*/*.safetensors"))
    report = kgc_ray.write_report([tmp_path / "model", model_directory], tmp_path / "r.html", 3, **llm)
    assert len(report["mrr"]) == 2


def test_a_real_llm_follows_the_scores_schema(cosign):
    scorer = cosign.get_scorer("train")
    examples = MaskedQueries.from_queries(cosign.graph.valid.sample(1).to_queries()[0])
    reranker = LlmReranker(OnlineLlmClient(LlmConfig.parse(f"hf:{SMOL_LM}", None, LlmSettings())))
    entities, scores = reranker.search_answers(
        scorer.context, GeneratorInputs(examples, scorer.context.finder(examples))
    )
    assert (entities >= 0).any()
    assert np.array_equal(np.isfinite(scores), entities >= 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--recipe", "cosign-wn18rr"], "need an LLM"),
        (["--recipe", "no-organizer", "--llm", "hf:x"], "no use for --llm"),
        (["--method", "cosign", "--set", "epochs=2"], "cosign.generator.epochs"),
        (["--method", "cosign", "--set", "neighbours=2"], "is for --method kermit"),
        (["--set", "beam=2"], "is for --method cosign"),
        (["--method", "cosign", "--set", "t5=google/bert_uncased_L-2_H-128_A-2"], "needs a T5"),
    ],
)
def test_invalid_settings_are_rejected_before_training(options, message, europe_directory, kgc, tmp_path):
    result = kgc("train", europe_directory, "--out", tmp_path / "model", *options)
    assert result.code == 2
    assert message in result.err


def test_the_paper_recipes_resolve_and_train(europe, quick_cosign, tmp_path):
    names = [name for name in list_recipe_names() if name.startswith("cosign-") and name != "cosign-gpu"]
    recipes = {name: resolve_recipe(read_overrides(name, None), gpu=True).cosign for name in names}
    assert [recipe.collector.sharpness for recipe in recipes.values()] == [15, 15, 15, 20, 25]
    assert recipes["cosign-icews14"].generator.input_tokens == 420
    small = quick_cosign | {"collector.epochs": 1, "generator.epochs": 1}
    model = kgc_ray.train(europe, tmp_path / "model", recipe="cosign-wn18rr+no-organizer", settings=small)
    assert model.get_scorer("train").settings.decoding == "constrained"
    assert model.manifest.test.queries == 30


def test_collect_writes_training_facts_in_the_user_s_ids_and_resumes(
    europe, europe_directory, kgc, tmp_path, monkeypatch
):
    monkeypatch.setattr("kgc_ray.models.cosign.collection._QUERY_BATCH_SIZE", 100)
    result = kgc("collect", europe_directory, "--out", tmp_path, "--json").json
    rows = pq.read_table(result["paths"]).to_pylist()
    training_facts = set(list_fact_ids(europe, europe.train.facts))
    assert len(rows) == result["queries"] == len(europe.full_graph.facts.to_queries()[0].deduplicate()[0])
    assert result["recall"]["neighbourhood"] >= result["recall"]["pruned"] > 0.3
    facts = {(f["head"], f["relation"], f["tail"]) for row in rows for path in row["paths"] for f in path["facts"]}
    assert set() < facts <= training_facts

    first, second, *_ = sorted((tmp_path / "paths").iterdir())
    modification_time = first.stat().st_mtime_ns
    second.unlink()
    assert kgc("collect", europe_directory, "--out", tmp_path, "--json").json == result
    assert (pq.read_table(result["paths"]).to_pylist(), first.stat().st_mtime_ns) == (rows, modification_time)

    assert "--force" in kgc("collect", europe_directory, "--out", tmp_path, "--per-fact").err
    assert "no part of a collection" in kgc("collect", europe_directory, "--out", europe_directory, "--force").err
    for row in pq.read_table(
        kgc("collect", europe_directory, "--out", tmp_path, "--per-fact", "--force", "--json").json["paths"]
    ).to_pylist():
        masked_fact = {
            "head": row["head"] or row["answer"],
            "relation": row["relation"],
            "tail": row["tail"] or row["answer"],
            "time": None,
        }
        assert all(masked_fact not in path["facts"] for path in row["paths"])


def test_collect_keeps_dates(tmp_path):
    graph = make_temporal_graph(0, 100)
    rows = pq.read_table(kgc_ray.collect(graph, tmp_path)["paths"]).to_pylist()
    assert {row["time"].toordinal() for row in rows} == set(graph.full_graph.facts.times)
