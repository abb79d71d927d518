"""COSIGN's T5 forward pass, beam search and losses, compared with transformers and exhaustive scoring."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.decode import GenerateBaseline
from kgc_ray.models.cosign import t5_module
from kgc_ray.models.cosign.collector import Collector, compute_collector_losses
from kgc_ray.models.cosign.contexts import PADDING_INDEX
from kgc_ray.models.cosign.examples import MaskedQueries
from kgc_ray.models.cosign.generator import Generator, GeneratorContext, GeneratorInputs
from kgc_ray.models.cosign.inputs import T5InputBuilder
from kgc_ray.models.cosign.organizer import Organizer
from kgc_ray.models.cosign.paths import PathFinder
from kgc_ray.models.cosign.settings import CosignSettings
from kgc_ray.nn.pretrained import fetch_pretrained
from kgc_ray.nn.tokenizer import Tokenizer
from kgc_ray.signals.path_rules import PathRuleSignal
from tests.helpers import fit_signal, make_graph
from tests.pretrained_models import T5_SMALL

DUPLICATE_NAMES = ["bank", "bank", "bank", "bank (2)", "bank of England", "Bank"]
UNKNOWN_TOKEN_NAMES = ["東京", "大阪", "京都", "🙂", "</s>", "<extra_id_1>", "<pad>"]
PREFIX_NAMES = ["New York", "New York City", "New", "x " * 200, "x " * 201]
AMBIGUOUS_NAMES = [*DUPLICATE_NAMES, *UNKNOWN_TOKEN_NAMES, *PREFIX_NAMES, "café", "cafe\u0301", "\u200b"]


def build_context(graph, directory, **overrides):
    settings = CosignSettings.parse(overrides)
    tokenizer = Tokenizer.from_pretrained(fetch_pretrained(T5_SMALL))
    finder = PathFinder((fit_signal(PathRuleSignal, graph, directory),), settings.paths)
    return GeneratorContext(finder, T5InputBuilder(graph.train, graph.train, tokenizer, settings))


def sample_inputs(context, graph, fact_count):
    """Return the inputs of both queries of each of `fact_count` training facts."""
    examples = MaskedQueries.from_queries(graph.train.facts.sample(fact_count).to_queries()[0])
    return GeneratorInputs(examples, context.finder(examples))


def allow_known_answers(inputs):
    return replace(inputs, examples=replace(inputs.examples, is_zero_shot=np.ones(len(inputs), bool)))


@pytest.fixture(scope="module")
def generator():
    return Generator.from_pretrained(CosignSettings()).requires_grad_(False)


@pytest.fixture(scope="module")
def ambiguous_graph():
    pairs = np.random.default_rng(0).integers(len(AMBIGUOUS_NAMES), size=(90, 2))
    entities = [(f"e{index}", name, "") for index, name in enumerate(AMBIGUOUS_NAMES)]
    return make_graph([(f"e{head}", "near", f"e{tail}") for head, tail in pairs], entities=entities)


def test_beam_search_matches_transformers_generate(generator, europe, tmp_path):
    context = build_context(europe, tmp_path, decoding="constrained", beam=8)
    inputs = allow_known_answers(sample_inputs(context, europe, 2))
    entities, log_probs = generator.search_answers(context, inputs)
    baseline = GenerateBaseline(fetch_pretrained(T5_SMALL), context)
    expected_entities, expected_log_probs = baseline.search_answers(context.build_encoder_inputs(inputs), 8)
    assert np.array_equal(entities, expected_entities)
    np.testing.assert_allclose(log_probs, expected_log_probs, atol=1e-3)


@pytest.mark.parametrize("decoding", ["guided", "constrained"])
def test_full_beam_matches_exhaustive_scoring_with_each_entity_once(decoding, generator, ambiguous_graph, tmp_path):
    entity_count = len(AMBIGUOUS_NAMES)
    context = build_context(ambiguous_graph, tmp_path, decoding=decoding, beam=entity_count, name_tokens=6)
    inputs = sample_inputs(context, ambiguous_graph, 2)
    entities, log_probs = generator.search_answers(context, inputs)
    expected = generator.score_candidates(context, inputs, np.tile(np.arange(entity_count), (4, 1))).numpy()
    known_answers = inputs.examples.get_known_answers(ambiguous_graph.train)
    for row, padded_answers in enumerate(entities):
        answers = padded_answers[padded_answers != PADDING_INDEX]
        assert len(known_answers[row])
        assert sorted([*answers, *known_answers[row]]) == list(range(entity_count))
        np.testing.assert_allclose(log_probs[row, : len(answers)], expected[row, answers], atol=1e-3)
        assert (np.diff(log_probs[row, : len(answers)]) <= 0).all()
        assert decoding != "guided" or np.exp(log_probs[row]).sum() == pytest.approx(1, abs=1e-4)


def test_teacher_forcing_matches_transformers(generator, europe, tmp_path):
    context = build_context(europe, tmp_path, decoding="constrained")
    inputs = sample_inputs(context, europe, 1)
    candidates = np.array([[40, 41], [42, 43]])
    log_probs = generator.score_candidates(context, inputs, candidates)
    for (row, column), entity in np.ndenumerate(candidates):
        label = context.input_builder.labels[entity].tolist()
        input_ids = torch.tensor([context.build_encoder_inputs(inputs)[row].tolist()])
        decoder_input_ids = torch.tensor([[0, context.input_builder.mask_id, *label[:-1]]])
        logits = generator.t5.transformer(input_ids, decoder_input_ids=decoder_input_ids).logits
        expected = logits[0, 1:].log_softmax(dim=1)[range(len(label)), label].sum().item()
        assert log_probs[row, column].item() == pytest.approx(expected, abs=1e-3)


def test_free_decoding_returns_only_beams_that_spell_an_entity(generator, europe, tmp_path):
    context = build_context(europe, tmp_path, decoding="free", beam=12)
    inputs = allow_known_answers(sample_inputs(context, europe, 3))
    entities, log_probs = generator.search_answers(context, inputs)
    is_entity = entities != PADDING_INDEX
    assert 0 < is_entity.sum() < is_entity.size
    expected = generator.score_candidates(context, inputs, np.maximum(entities, 0)).numpy()
    np.testing.assert_allclose(log_probs[is_entity], expected[is_entity], atol=1e-3)


def test_names_contain_no_special_token(ambiguous_graph, tmp_path):
    input_builder = build_context(ambiguous_graph, tmp_path).input_builder
    assert not np.isin(input_builder.name_tokens.values, [0, 1, input_builder.mask_id, input_builder.end_id]).any()


def test_organizer_matches_the_greedy_decoding_and_loss_of_transformers(generator, europe, tmp_path):
    context = build_context(europe, tmp_path, organizer={"passage_tokens": 12})
    input_builder = context.input_builder
    inputs = sample_inputs(context, europe, 2)
    inputs = inputs[np.flatnonzero(inputs.paths.has_path[:, 0])[:2]]
    queries = inputs.examples.queries
    texts = ["Lisbon lies in Portugal.", "It is a port."]
    organizer = Organizer(generator.t5)
    reference = generator.t5.transformer
    eos_id = reference.config.eos_token_id
    passages = organizer.generate_passages(input_builder, queries, inputs.paths)
    expected_losses = []
    for row, text in enumerate(texts):
        input_ids = torch.tensor([context.build_encoder_inputs(inputs)[row].tolist()])
        expected_tokens = reference.generate(input_ids, max_new_tokens=12)[0, 1:].tolist()
        assert passages[row].tolist() == [token for token in expected_tokens if token != eos_id]
        labels = torch.tensor([[*input_builder.tokenize_texts([text], 12).values.tolist(), eos_id]])
        expected_losses.append(reference(input_ids, labels=labels).loss * labels.shape[1] / 12)
    task = organizer.build_task(input_builder, queries, inputs.paths, texts, 0)
    assert task(0) == pytest.approx(np.mean(expected_losses), abs=1e-4)


@pytest.mark.parametrize("name", ["collector", "organizer", "guided", "constrained"])
def test_training_step_has_no_host_synchronization(name, tiny_t5, europe, tmp_path, monkeypatch):
    """The meta device raises an error if a value is read, or if an operand was left on the host."""
    context = build_context(europe, tmp_path, t5=str(tiny_t5), decoding=name if name == "constrained" else "guided")
    input_builder = context.input_builder
    examples = MaskedQueries.from_training_facts(europe, 0)[:40]
    inputs = GeneratorInputs(examples, context.finder(examples))
    inputs = inputs[np.flatnonzero(inputs.paths.has_path[:, 0])]
    module_class, *arguments = {
        "collector": (Collector, input_builder, inputs.examples, inputs.paths),
        "organizer": (Organizer, input_builder, inputs.examples.queries, inputs.paths, ["It is a port."] * len(inputs)),
    }.get(name, (Generator, context, inputs, inputs, inputs.examples.answers, europe.full_graph))
    task = module_class.from_pretrained(input_builder.settings).build_task(*arguments, 0).to("meta").train()
    monkeypatch.setattr("kgc_ray.training.hardware.get_default_device", lambda: torch.device("meta"))
    monkeypatch.setitem(t5_module._BATCH_TOKENS, "meta", 1_000)
    task(0).backward()
    assert all(parameter.grad.is_meta for parameter in task.parameters() if parameter.requires_grad)


def test_collector_losses_match_their_formula():
    logits = torch.tensor([[1.0, -0.5, 0.3, 9.0], [0.2, -1.0, 9.0, 9.0]])
    is_positive = torch.tensor([[1, 0, 0, 0], [0, 0, 0, 0]]).bool()
    is_negative = torch.tensor([[0, 1, 1, 0], [1, 1, 0, 0]]).bool()
    first, second = logits.sigmoid().numpy()
    cross_entropies = [-np.log([first[0], 1 - first[1], 1 - first[2]]).mean(), -np.log(1 - second[:2]).mean()]
    assert compute_collector_losses(logits, is_positive, is_negative, 0).tolist() == pytest.approx(cross_entropies)
    pairwise_loss = np.log(1 + np.exp(20 * (first[1:3] - first[0])).sum())
    expected = [cross_entropies[0] + pairwise_loss, cross_entropies[1]]
    assert compute_collector_losses(logits, is_positive, is_negative, 20).tolist() == pytest.approx(expected)
