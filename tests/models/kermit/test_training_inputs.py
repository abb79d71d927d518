"""KERMIT's loss, batches, encoder inputs and proximity bonus."""

import math
from collections import Counter

import numpy as np
import pytest
import torch

from kgc_ray.graph.facts import Queries
from kgc_ray.models.kermit.batches import KermitBatchSampler
from kgc_ray.models.kermit.enrichment import Enrichment
from kgc_ray.models.kermit.fit import build_task
from kgc_ray.models.kermit.inputs import KermitInputBuilder
from kgc_ray.models.kermit.loss import compute_contrastive_loss
from kgc_ray.models.kermit.proximity import choose_proximity
from kgc_ray.nn.pretrained import fetch_pretrained
from kgc_ray.nn.tokenizer import Tokenizer
from kgc_ray.pipeline.recipe import read_overrides, resolve_recipe
from kgc_ray.training.distributed_context import DistributedContext
from tests.helpers import QUICK_KERMIT, make_graph, make_random_graph
from tests.pretrained_models import TINY_BERT

CPU_CONTEXT = DistributedContext(0, 1, torch.device("cpu"))


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.from_pretrained(fetch_pretrained(TINY_BERT))


def make_settings(recipe=None, **overrides):
    return resolve_recipe(read_overrides(recipe, QUICK_KERMIT | overrides)).kermit


def decode_rows(tokenizer, tokens):
    return [tokenizer.backend.decode(tokens[row].tolist(), skip_special_tokens=False) for row in range(len(tokens))]


def compute_reference_losses(cosines, positive_mask, answer_mask, margin, temperature):
    losses = []
    for scores, is_positive, is_answer in zip(
        cosines.detach().double().numpy(), positive_mask, answer_mask, strict=True
    ):
        negative_sum = sum(math.exp(score / temperature) for score in scores[~is_answer])
        terms = [math.exp((score - margin) / temperature) for score in scores[is_positive]]
        losses.append(-sum(math.log(term / (term + negative_sum)) for term in terms) / len(terms))
    return losses


def test_loss_matches_its_formula():
    generator = torch.Generator().manual_seed(0)
    cosines = (torch.rand(6, 9, generator=generator, dtype=torch.float64) * 2 - 1).requires_grad_()
    answer_mask = torch.rand(6, 9, generator=generator) < 0.4
    answer_mask[:, 0] = answer_mask[5] = True  # the last query has no negative
    positive_mask = answer_mask.clone()
    positive_mask[2, 1:] = False

    losses = compute_contrastive_loss(cosines, positive_mask, answer_mask, 0.02, 0.05)
    expected = compute_reference_losses(cosines, positive_mask.numpy(), answer_mask.numpy(), 0.02, 0.05)
    assert losses.tolist() == pytest.approx(expected)
    losses.sum().backward()
    assert cosines.grad.isfinite().all()


@pytest.mark.parametrize("recipe", [None, "single-positive"])
def test_single_positive_recipe_trains_one_answer_and_excludes_the_others_from_the_negatives(recipe):
    settings = make_settings(recipe, batch_size=50)
    task = build_task(make_random_graph(0, facts=500), Enrichment.empty(), settings, 0, CPU_CONTEXT)
    batch, query_inputs, entity_inputs = task.build_inputs(0)
    assert batch.answer_mask.sum(axis=1).max() > 1
    assert not (batch.positive_mask & ~batch.answer_mask).any()
    assert (batch.positive_mask.sum(axis=1) == 1).all() == bool(recipe)

    with torch.no_grad():
        loss = task(0).item()
        cosines = task.model.query_encoder(query_inputs) @ task.model.entity_encoder(entity_inputs).T

    def matches_loss(positive_mask, answer_mask):
        losses = compute_reference_losses(cosines, positive_mask, answer_mask, settings.margin, settings.temperature)
        return loss == pytest.approx(np.mean(losses), abs=1e-4)

    assert matches_loss(batch.positive_mask, batch.answer_mask)
    assert matches_loss(batch.answer_mask, batch.answer_mask) == (not recipe)  # other answers as positives
    assert matches_loss(batch.positive_mask, batch.positive_mask) == (not recipe)  # other answers as negatives


@pytest.mark.parametrize("days", [0, 2])
@pytest.mark.parametrize("overrides", [{}, {"answers_per_query": 2}, {"answers_per_query": 1}, {"positives": "single"}])
def test_epoch_trains_every_fact_in_both_directions(overrides, days):
    graph = make_random_graph(0, facts=500, days=days).train
    sampler = KermitBatchSampler(graph, make_settings(batch_size=50, **overrides), seed=0)
    queries, answers = graph.facts.to_queries()
    expected_pairs = set(zip(queries.entities, queries.relations, queries.times, answers, strict=True))

    positive_counts = Counter()
    for step in range(sampler.steps_per_epoch, 2 * sampler.steps_per_epoch):
        batch = sampler[step]
        assert len(set(batch.entities)) == len(batch.entities)
        batch_queries = zip(batch.queries.entities, batch.queries.relations, batch.queries.times, strict=True)
        for row, query in enumerate(batch_queries):
            assert batch.answer_mask[row].tolist() == [(*query, entity) in expected_pairs for entity in batch.entities]
            positive_counts.update((*query, entity) for entity in batch.entities[batch.positive_mask[row]])
    assert positive_counts.keys() == expected_pairs
    assert (max(positive_counts.values()) == 1) == ("positives" in overrides)
    assert sampler[0].query_indices.tolist() != sampler[sampler.steps_per_epoch].query_indices.tolist()


def test_neighbour_lists_do_not_leak_the_facts_of_the_batch(tokenizer):
    names = ["apple", "bread", "chair", "dog", "engine", "forest", "guitar", "house", "island", "jacket"]
    pairs = np.random.default_rng(0).choice(names, (30, 2))
    graph = make_graph([(head, "likes", tail) for head, tail in pairs if head != tail], [("dog", "likes", "dog")])
    settings = make_settings(neighbours=10, entity_tokens=30, batch_size=6)
    task = build_task(graph, Enrichment.empty(), settings, 0, CPU_CONTEXT)
    name_tokens = tokenizer(graph.entities.names, 1).values

    mention_count = 0
    for step in range(task.steps_per_epoch):
        batch, query_inputs, entity_inputs = task.build_inputs(step)
        mention_count += np.isin(entity_inputs.values, name_tokens).sum() - len(entity_inputs)
        for row, column in zip(*batch.answer_mask.nonzero(), strict=True):
            assert name_tokens[batch.entities[column]] not in query_inputs[row]
            assert name_tokens[batch.queries.entities[row]] not in entity_inputs[column]
    assert mention_count > 20


@pytest.mark.parametrize(
    ("layout", "expected_with_text", "expected_without_text"),
    [
        (
            "sep",
            "[CLS] rome : old old [SEP] part of [SEP] italy [SEP]",
            "[CLS] rome : old old [SEP] inverse part of [SEP]",
        ),
        ("space", "[CLS] rome : old old [SEP] part of italy [SEP]", "[CLS] rome : old old [SEP] inverse part of [SEP]"),
        ("predicted-only", "[CLS] italy [SEP]", "[CLS] [SEP]"),
    ],
)
def test_each_query_segment_has_a_separate_token_budget(tokenizer, layout, expected_with_text, expected_without_text):
    graph = make_graph([("1", "part_of", "2")], entities=[("1", "Rome", "old " * 999)]).train
    settings = make_settings(entity_tokens=4, predicted_tokens=1, layout=layout)
    input_builder = KermitInputBuilder(graph, tokenizer, settings, Enrichment.empty())
    queries = Queries(np.array([0, 0]), np.array([0, 1]), np.array([0, 0]))
    tokens = input_builder.build_query_inputs(queries, input_builder.tokenize_predicted_texts(["Italy, surely", ""]))
    assert decode_rows(tokenizer, tokens) == [expected_with_text, expected_without_text]


def test_long_relation_keeps_both_ends_and_is_followed_by_the_date(tokenizer):
    graph = make_graph([("a", "one two three four five six", "b", "2014-05-13")]).train
    input_builder = KermitInputBuilder(graph, tokenizer, make_settings(relation_tokens=4), Enrichment.empty())
    queries = graph.facts.to_queries()[0]
    tokens = input_builder.build_query_inputs(queries, input_builder.tokenize_predicted_texts(["", ""]))
    assert decode_rows(tokenizer, tokens)[1] == "[CLS] b [SEP] inverse four five six 2014 - 05 - 13 [SEP]"


def test_relation_overrides_the_bonus_only_with_a_validation_gain():
    entity_count = 120
    ring_facts = [(f"{index}", "next", f"{(index + 1) % entity_count}") for index in range(entity_count)]
    inverse_facts = [(tail, "previous", head) for head, _, tail in ring_facts[:40]]
    distant_facts = [
        (f"{index}", "opposite", f"{(index + entity_count // 2) % entity_count}") for index in range(entity_count)
    ]
    graph = make_graph(ring_facts, inverse_facts + distant_facts)
    scores = torch.rand(entity_count, 6, entity_count, generator=torch.Generator().manual_seed(0)) / 10
    for head, _, tail in distant_facts:  # these already rank first, so any bonus lowers their rank
        scores[graph.entities.resolve(head), 2:4, graph.entities.resolve(tail)] = 0.11

    proximity = choose_proximity(
        lambda queries: scores[queries.entities, queries.relations], 50, graph, make_settings()
    )
    assert proximity.usual == (0, 0.0)
    assert list(proximity.by_relation) == ["previous"]
    assert proximity.by_relation["previous"][0] == 1
