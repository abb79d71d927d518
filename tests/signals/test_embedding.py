"""The ComplEx signals: the loss, the optimizer, resuming and the temporal variant."""

import numpy as np
import pytest
import torch

from kgc_ray.evaluation.evaluator import evaluate_scorer
from kgc_ray.signals.complex_task import ComplexTask
from kgc_ray.signals.embedding import EmbeddingSignal, TemporalEmbeddingSignal
from kgc_ray.signals.settings import EmbeddingSettings
from kgc_ray.training.adagrad import RowAdagrad
from kgc_ray.training.checkpoints import CheckpointStore
from tests.helpers import fit_signal, make_random_graph, split_rows


def test_loss_and_gradients_equal_the_formula(matmul_backend):
    graph = make_random_graph(0).train
    settings = EmbeddingSettings(embedding_penalty=0.3, relation_loss=0)
    task = ComplexTask(graph, settings, 8, 64, 0, temporal=False)
    for weight in task.parameters():
        weight.data *= 50
    batch = task.sample_batch(0)
    loss = task(0)
    gradients = torch.autograd.grad(loss, list(task.parameters()))

    entities, relations = (torch.complex(*table.chunk(2, dim=1)) for table in (task.entities, task.relations))
    losses = []
    for row, column in zip(batch.answer_rows, batch.answer_columns, strict=True):
        head, relation = entities[batch.queries.entities[row]], relations[batch.relations[row]]
        logits = (head * relation * entities[batch.entities].conj()).sum(dim=1).real + task.corrections[batch.entities]
        n3_penalty = sum(vector.abs().pow(3).sum() for vector in (head, relation, entities[batch.entities[column]]))
        losses.append(0.3 * n3_penalty - logits.log_softmax(dim=0)[column])
    expected = torch.stack(losses).mean()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(
        [gradient.to_dense() for gradient in gradients], list(torch.autograd.grad(expected, list(task.parameters())))
    )


def test_row_adagrad_equals_torch_adagrad():
    actual, expected = (torch.nn.Parameter(torch.ones(6, 3)) for _ in range(2))
    optimizers = RowAdagrad([actual], 0.1), torch.optim.Adagrad([expected], 0.1)
    for rows in ([0, 2], [2, 5], [1, 2]):
        for weight, optimizer in zip((actual, expected), optimizers, strict=True):
            optimizer.zero_grad()
            torch.nn.functional.embedding(torch.tensor(rows), weight, sparse=weight is actual).pow(3).sum().backward()
            optimizer.step()
    torch.testing.assert_close(actual, expected)


def test_resumed_equals_uninterrupted(tmp_path, monkeypatch):
    graph = make_random_graph(0)
    save = CheckpointStore.save_latest
    uninterrupted = fit_signal(EmbeddingSignal, graph, tmp_path / "a", effort=0.1)

    def save_and_interrupt(checkpoints, state):
        save(checkpoints, state)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(CheckpointStore, "save_latest", save_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            fit_signal(EmbeddingSignal, graph, tmp_path / "b", effort=0.1)
    assert np.array_equal(
        fit_signal(EmbeddingSignal, graph, tmp_path / "b", effort=0.1).parameters["entities"],
        uninterrupted.parameters["entities"],
    )


def test_only_the_temporal_embedding_learns_time_dependent_facts(tmp_path):
    rows = [
        (f"e{e}", "with", f"g{(e + month) % 6}", f"2014-{month}-{day}")
        for e in range(12)
        for month in range(1, 7)
        for day in range(1, 15)
    ]
    graph = split_rows(rows, np.random.default_rng(0))
    static, temporal = (
        evaluate_scorer(fit_signal(signal_class, graph, tmp_path), graph, direction="tail").mrr
        for signal_class in (EmbeddingSignal, TemporalEmbeddingSignal)
    )
    assert static < 0.5 < 0.9 < temporal
