"""Training runs: reproducibility, resuming, replacing a model, LLM text and recipes."""

import shutil
from functools import partial

import numpy as np
import pytest
import torch

import kgc_ray
from benchmarks.mock_llm_server import MODEL
from kgc_ray.errors import InputError, ModelError, SettingsError
from kgc_ray.models.kermit.batches import KermitBatchSampler
from kgc_ray.models.kermit.task import KermitTask
from kgc_ray.pipeline.recipe import (
    flatten_settings,
    list_recipe_names,
    parse_assignments,
    read_overrides,
    resolve_recipe,
)
from tests.helpers import QUICK_KERMIT, QUICK_KERMIT_OPTIONS, list_fact_ids, make_graph, make_random_graph, write_tsv

SMALL_GRAPH = make_random_graph(0, facts=70)


def test_training_lowers_the_loss_and_beats_random_ranking(ranker):
    validations = ranker.manifest.training["validations"]
    random_mrr = np.mean(1 / np.arange(1, len(ranker.graph.entities) + 1))
    assert validations[-1]["loss"] < 0.6 * validations[0]["loss"]
    assert ranker.manifest.test.mrr > 8 * random_mrr
    assert ranker.evaluate("test") == ranker.manifest.test


def test_replacing_the_test_file_changes_no_score(europe_directory, europe, tmp_path):
    modified_directory = shutil.copytree(europe_directory, tmp_path / "other")
    entity_ids = europe.entities.ids
    write_tsv(
        modified_directory / "test.tsv",
        [("0", "part_of", entity_ids[0]), (entity_ids[1], "a new relation", entity_ids[2])],
    )
    original, modified = (
        kgc_ray.train(directory, tmp_path / name, settings=QUICK_KERMIT | {"neighbours": 3, "entity_tokens": 20})
        for name, directory in (("a", europe_directory), ("b", modified_directory))
    )

    queries = europe.valid.to_queries()[0]
    seen_count = len(europe.drop_test_split().entities)
    assert torch.equal(
        *(ranker.get_scorer("train").score_all(queries)[:, :seen_count] for ranker in (original, modified))
    )
    torch.testing.assert_close(
        *(ranker.get_calibrated_scorer("train").calibration.state_dict() for ranker in (original, modified))
    )
    assert original.manifest.training["validations"] == modified.manifest.training["validations"]


def test_the_seed_determines_the_model_and_every_run_is_kept_and_reported(kgc, tmp_path, monkeypatch):
    monkeypatch.setenv("KGC_RUNS", str(tmp_path / "runs"))
    for split, facts in SMALL_GRAPH.splits.items():
        write_tsv(tmp_path / f"graph/{split}.tsv", list_fact_ids(SMALL_GRAPH, facts))
    options = (*QUICK_KERMIT_OPTIONS, "--set=batch_size=32", "--json")
    runs = [kgc("train", tmp_path / "graph", "--seed", seed, *options).json for seed in (1, 1, 2)]
    models = [run["model"] for run in runs]
    queries = SMALL_GRAPH.valid.to_queries()[0]
    scores, same_seed_scores, other_seed_scores = (
        kgc_ray.load_model(model).get_scorer("train").score_all(queries) for model in models
    )
    assert torch.equal(scores, same_seed_scores)
    assert not torch.equal(scores, other_seed_scores)

    reported = kgc_ray.write_report(models, tmp_path / "r.html")["mrr"]
    assert list(reported.values()) == [round(run["test"]["mrr"], 4) for run in runs]
    assert "<td>seed<td>1<td>1<td>2<" in (tmp_path / "r.html").read_text()


def test_only_a_model_is_replaced_and_only_by_force(tmp_path, logs):
    kgc_ray.train(SMALL_GRAPH, tmp_path / "model", settings=QUICK_KERMIT)
    assert "trains without LLM text" in logs()
    with pytest.raises(ModelError, match="Add --force"):
        kgc_ray.train(SMALL_GRAPH, tmp_path / "model", settings=QUICK_KERMIT)
    assert kgc_ray.train(SMALL_GRAPH, tmp_path / "model", settings=QUICK_KERMIT, seed=5, force=True).manifest.seed == 5
    assert [path.name for path in tmp_path.iterdir()] == ["model"]

    for index, name in enumerate(["notes.txt", ".hidden", "manifest.json"]):
        user_file = write_tsv(tmp_path / str(index) / name, [("{}",)])
        with pytest.raises(ModelError):
            kgc_ray.train(SMALL_GRAPH, user_file.parent, settings=QUICK_KERMIT, force=True)
        assert user_file.exists()


def test_force_rejects_a_model_directory_that_holds_user_files(model_directory, tmp_path):
    directory = shutil.copytree(model_directory, tmp_path / "model")
    write_tsv(directory / "answers.tsv", [("mine",)])
    with pytest.raises(ModelError, match=r"answers\.tsv"):
        kgc_ray.train(SMALL_GRAPH, directory, settings=QUICK_KERMIT, force=True)


def test_an_interrupted_run_resumes_unless_something_changed(server, tmp_path, monkeypatch, logs):
    train = partial(kgc_ray.train, llm=f"openai:{MODEL}", llm_url=server.url, max_calls=20)
    settings = QUICK_KERMIT | {"batch_size": 32}
    out = tmp_path / "model"
    forward = KermitTask.forward
    with monkeypatch.context() as patch:
        patch.setattr(KermitTask, "forward", lambda task, step: forward(task, step) if step < 2 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(SMALL_GRAPH, out, settings=settings)
    assert not out.exists()

    with pytest.raises(ModelError, match=r"differs in: kermit\.margin, data"):
        train(make_random_graph(1), out, settings=settings | {"margin": 0})
    train(SMALL_GRAPH, out, settings=settings, force=True)
    assert "Resuming at step 2" in logs()


def test_llm_text_is_trained_on_stored_and_optional(server, tmp_path):
    llm = {"llm": f"openai:{MODEL}", "llm_url": server.url}
    ranker = kgc_ray.train(SMALL_GRAPH, tmp_path / "model", settings=QUICK_KERMIT | {"query_share": 0.5}, **llm)
    call_count = server.calls
    manifest = ranker.manifest
    assert manifest.test.mrr != manifest.test_without_llm_text.mrr
    assert kgc_ray.load_model(tmp_path / "model", llm_text=False).evaluate() == manifest.test_without_llm_text

    again = kgc_ray.train(
        SMALL_GRAPH, tmp_path / "again", settings=QUICK_KERMIT, enrichment=tmp_path / "model.enrichment"
    )
    assert again.manifest.test == manifest.test
    assert again.manifest.settings["enrichment"]["query_share"] == 0.5
    assert server.calls == call_count

    online_ranker = kgc_ray.load_model(tmp_path / "model", **llm)
    stored = next(
        row
        for row in ranker.get_scorer("train").input_builder.enrichment.predicted_texts.to_pylist()
        if row["asks_for"] == "tail"
    )
    for head, new_calls in ((stored["entity"], 0), ({"name": "unheard of"}, 1), ({"name": "unheard of"}, 1)):
        query = {"head": head, "relation": stored["relation"]}
        assert (online_ranker.predict(**query) == ranker.predict(**query)) == (new_calls == 0)
        assert server.calls == call_count + new_calls

    server.key = "changed meanwhile"
    query = {"head": {"name": "asked during an outage"}, "relation": stored["relation"]}
    assert online_ranker.predict(**query) == ranker.predict(**query)

    with pytest.raises(SettingsError, match=r"another enrichment\.examples"):
        kgc_ray.train(SMALL_GRAPH, tmp_path / "x", recipe="no-examples", enrichment=tmp_path / "model.enrichment")
    with pytest.raises(InputError, match="none of this graph's"):
        kgc_ray.train("places", tmp_path / "x", enrichment=tmp_path / "model.enrichment")


@pytest.mark.parametrize("ablation", ["no-predicted-text", "no-examples", "no-llm-inverses", "single-positive"])
def test_each_ablation_disables_only_its_component(server, tmp_path, ablation):
    llm = {"llm": f"openai:{MODEL}", "llm_url": server.url}
    scorer = kgc_ray.train(
        SMALL_GRAPH, tmp_path / "m", recipe=f"kermit-wn18rr+{ablation}", settings=QUICK_KERMIT, **llm
    ).get_scorer("train")
    batch = KermitBatchSampler(scorer.graph, scorer.settings, 0)[0]
    assert batch.answer_mask.sum() > len(batch.queries)  # some queries have several answers in the batch
    has_masked_answers = (batch.answer_mask & ~batch.positive_mask).any()
    removed = {
        "no-predicted-text": not len(scorer.input_builder.enrichment.predicted_texts),
        "no-examples": not any("Examples" in prompt for prompt in server.prompts),
        "no-llm-inverses": scorer.input_builder.phrases[1].startswith("inverse phrase"),
        "single-positive": has_masked_answers,
    }
    assert [name for name, is_removed in removed.items() if is_removed] == [ablation]


def test_a_recipe_that_needs_an_llm_fails_before_the_graph_is_loaded(tmp_path):
    with pytest.raises(SettingsError, match="need LLM text"):
        kgc_ray.train("wn18rr", tmp_path / "model", recipe="kermit-wn18rr", workers=2)
    assert not list(tmp_path.iterdir())


def test_a_graph_without_validation_facts_is_rejected(tmp_path):
    with pytest.raises(InputError, match="no validation facts"):
        kgc_ray.train(make_graph([(f"a{n}", "r", f"b{n}") for n in range(60)]), tmp_path / "model")


def test_settings_override_recipes_and_recipes_override_gpu_defaults(tmp_path):
    for name in list_recipe_names():
        resolve_recipe(read_overrides(name, None))
    assert resolve_recipe(read_overrides(None, parse_assignments(["context=none"]))).cosign.context == "none"
    (tmp_path / "mine.yaml").write_text("kermit:\n  margin: 0.5\nlearning_rate: 1e-3\nepochs: 9\n")
    kermit = resolve_recipe(read_overrides(tmp_path / "mine.yaml", {"epochs": "3"}, time_budget="2h"), gpu=True).kermit
    assert (kermit.margin, kermit.training.learning_rate, kermit.training.epochs) == (0.5, 1e-3, 3)
    assert (kermit.training.batch_size, kermit.training.time_budget) == (1024, 7200)


def test_deeply_nested_settings_are_rejected():
    tree = {}
    for _ in range(1_500):
        tree = {"group": tree}
    with pytest.raises(SettingsError, match="nests too deeply"):
        dict(flatten_settings(tree))


def test_a_second_run_on_one_directory_fails_and_the_first_completes(model_directory, server, tmp_path, monkeypatch):
    out = tmp_path / "model"
    forward = KermitTask.forward
    concurrent_runs = [
        partial(kgc_ray.train, SMALL_GRAPH, out, settings=QUICK_KERMIT, force=True),
        partial(kgc_ray.update, model_directory, [("a", "part_of", "b")], out),
        partial(kgc_ray.collect, SMALL_GRAPH, out),
        partial(kgc_ray.enrich, SMALL_GRAPH, out, llm=f"openai:{MODEL}", llm_url=server.url),
    ]

    def forward_with_concurrent_runs(task, step):
        while concurrent_runs:
            with pytest.raises(SettingsError, match="Another run"):
                concurrent_runs.pop()()
        return forward(task, step)

    monkeypatch.setattr(KermitTask, "forward", forward_with_concurrent_runs)
    assert kgc_ray.train(SMALL_GRAPH, out, settings=QUICK_KERMIT).manifest.test
    assert not concurrent_runs
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_an_interrupt_while_a_model_is_replaced_leaves_the_old_one(model_directory, ranker, tmp_path, monkeypatch):
    out = shutil.copytree(model_directory, tmp_path / "model")

    def interrupt_commit(*arguments):
        raise KeyboardInterrupt

    # The first file to be installed is the manifest, after all new files have been staged.
    monkeypatch.setattr("kgc_ray.storage.publication._install_file", interrupt_commit)
    with pytest.raises(KeyboardInterrupt):
        kgc_ray.update(out, [("a", "part_of", "b")], out, force=True)
    assert kgc_ray.load_model(out).manifest == ranker.manifest
