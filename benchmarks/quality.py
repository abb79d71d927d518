"""PyKEEN's time to its best MRR within a time limit, divided by our time to exceed that MRR.

The baseline is ComplEx with inverse relations, a softmax over all entities and N3 regularization; DistMult and TuckER
are several times slower on a CPU. Its time counts only training, up to the epoch with the best validation MRR. Ours
counts everything until the model is saved. Both then rank the same test facts.
"""

import copy
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from pykeen.models import ComplEx
from pykeen.training import LCWATrainingLoop
from pykeen.training.callbacks import TrainingCallback

import kgc_ray
from benchmarks.evaluate import compute_pykeen_mrr, make_triples_factory
from benchmarks.steps import StopBenchmark
from kgc_ray.memory import keep_freed_memory
from kgc_ray.training.hardware import get_default_device

_VALIDATION_FACT_COUNT = 1_000  # ranked after each of PyKEEN's epochs
_TEST_FACT_COUNT = 4_000  # ranked by both models
_TIME_BUDGETS = ("15s", "30s", "1m", "2m", "4m", "8m", "16m")  # ours, tried in order
_NEAR_BEST_FRACTION = 0.99  # of PyKEEN's best validation MRR, for the second ratio


class ValidationCallback(TrainingCallback):
    """Validates after each epoch, keeps the best weights, and stops before training exceeds `max_seconds`."""

    def __init__(self, split_graph, max_seconds):
        super().__init__()
        self.history = []  # (training seconds, validation MRR) per epoch
        self.best_weights = None
        self._split_graph = split_graph
        self._max_seconds = max_seconds
        self._training_seconds = 0.0
        self._epoch_start_time = time.perf_counter()

    def post_epoch(self, epoch, epoch_loss, **kwargs):
        self._training_seconds += time.perf_counter() - self._epoch_start_time
        mrr = compute_pykeen_mrr(self.model, self._split_graph, self._split_graph.valid.sample(_VALIDATION_FACT_COUNT))
        if all(mrr > previous_mrr for _, previous_mrr in self.history):
            self.best_weights = copy.deepcopy(self.model.state_dict())
        self.history.append((self._training_seconds, mrr))
        print(f"PyKEEN after {self._training_seconds:.0f} s: validation MRR {mrr:.4f}", flush=True)
        if self._training_seconds * (epoch + 1) / epoch > self._max_seconds:
            raise StopBenchmark
        self._epoch_start_time = time.perf_counter()

    def get_seconds_to_reach(self, fraction):
        """Return the training time at which validation MRR first reached `fraction` of its maximum."""
        best_mrr = max(mrr for _, mrr in self.history)
        return next(seconds for seconds, mrr in self.history if mrr >= fraction * best_mrr)


@keep_freed_memory()
def run_benchmark(graph, settings, minutes):
    """Train the baseline for `minutes`, then ours with increasing time budgets until its test MRR is higher."""
    split_graph = kgc_ray.load_graph(graph)
    baseline, callback = _train_baseline(split_graph, 60 * minutes)
    baseline_mrr = compute_pykeen_mrr(baseline, split_graph, split_graph.test.sample(_TEST_FACT_COUNT))
    baseline_seconds = callback.get_seconds_to_reach(1)
    result = {
        "pykeen": {"seconds": round(baseline_seconds), "mrr": round(baseline_mrr, 4), "epochs": len(callback.history)}
    }
    for time_budget in _TIME_BUDGETS:
        with tempfile.TemporaryDirectory() as temporary_directory:
            out = Path(temporary_directory, "model")
            start_time = time.perf_counter()
            ranker = kgc_ray.train(split_graph.drop_test_split(), out, time_budget=time_budget, settings=settings)
            seconds = time.perf_counter() - start_time
            mrr = ranker.evaluate(graph=split_graph, sample=_TEST_FACT_COUNT).mrr
        if mrr > baseline_mrr:
            return {
                "ratio": round(baseline_seconds / seconds, 1),
                "ratio_to_near_best": round(callback.get_seconds_to_reach(_NEAR_BEST_FRACTION) / seconds, 1),
                "ours": {"time_budget": time_budget, "seconds": round(seconds), "mrr": round(mrr, 4)},
            } | result
    return {"ratio": 0.0} | result


def _train_baseline(split_graph, max_seconds):
    """Return PyKEEN's ComplEx with its best weights, and the callback that holds its validation history."""
    callback = ValidationCallback(split_graph, max_seconds)
    initializer = partial(torch.nn.init.normal_, std=1e-3)
    triples = make_triples_factory(split_graph)
    model = ComplEx(
        triples_factory=triples,
        embedding_dim=96,
        loss="crossentropy",
        entity_initializer=initializer,
        relation_initializer=initializer,
        regularizer="powersum",
        regularizer_kwargs={"p": 3, "weight": 0.04},
        random_seed=0,
    ).to(get_default_device())
    optimizer = torch.optim.Adagrad(model.get_grad_params(), lr=0.1)
    loop = LCWATrainingLoop(
        model=model, triples_factory=triples, optimizer=optimizer, automatic_memory_optimization=False
    )
    with suppress(StopBenchmark):
        loop.train(triples, num_epochs=10**6, batch_size=512, callbacks=[callback], use_tqdm=False, pin_memory=False)
    model.load_state_dict(callback.best_weights)
    return model, callback
