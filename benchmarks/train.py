"""KERMIT's training speed against sentence-transformers' trainer and SimKGC's recipe; then MRR at equal time.

All trainers use the same batch size, so an epoch's time is projected from its preprocessing and a few timed steps.
"""

import gc
import math
import tempfile
import time

import numpy as np

from benchmarks.steps import count_batch_tokens, time_steps
from benchmarks.train_baselines import BaselineTrainers
from kgc_ray import load_graph
from kgc_ray.models.kermit.enrichment import Enrichment
from kgc_ray.models.kermit.fit import build_task
from kgc_ray.pipeline.recipe import read_overrides, resolve_recipe
from kgc_ray.storage import Directory
from kgc_ray.training.distributed_context import DistributedContext
from kgc_ray.training.hardware import resolve_dtype
from kgc_ray.training.loop import train_task

_SAMPLED_BATCH_COUNT = 200  # batches from which the mean token count is estimated


def run_benchmark(graph, settings, rounds, steps, seconds):
    """Time `steps` steps of each trainer in each round. If `seconds` is nonzero, also train that long and validate."""
    context = DistributedContext.from_process_group()
    split_graph = load_graph(graph).drop_test_split()
    kermit = resolve_recipe(read_overrides(None, settings), gpu=context.device.type == "cuda").kermit
    baselines = BaselineTrainers(split_graph, kermit)
    fact_count = len(split_graph.train.facts)
    steps_per_epoch = math.ceil(2 * fact_count / kermit.training.batch_size)
    timed_step_count = max(1, min(steps, steps_per_epoch - 2))

    def create_task(seed):
        return build_task(split_graph, Enrichment.empty(), kermit, seed, context)

    def time_ours(step_count, seed):
        """Our batches differ in token count, so the timed steps are scaled to the mean batch."""
        start_time = time.perf_counter()
        task = create_task(seed)
        task.build_inputs(0)
        preprocessing_seconds = time.perf_counter() - start_time
        batch_count = min(steps_per_epoch, max(_SAMPLED_BATCH_COUNT, step_count + 1))
        token_counts = np.array([count_batch_tokens(task, step) for step in range(batch_count)])
        scale = token_counts.mean() / token_counts[1 : step_count + 1].mean()
        return time_steps(task, kermit.training, step_count) * scale + preprocessing_seconds / steps_per_epoch

    timers = {"ours": time_ours, "sentence_transformers": baselines.time_sentence_transformers}
    timings = {name: [] for name in timers}
    for seed in range(rounds):
        for name, time_trainer in timers.items():
            timings[name].append(time_trainer(timed_step_count, seed))
            gc.collect()
    step_seconds = {name: float(np.mean(values)) for name, values in timings.items()}
    step_seconds["simkgc"] = baselines.time_simkgc(1, 0)
    result = {
        "ratio": round(step_seconds["sentence_transformers"] / step_seconds["ours"], 2),
        "ratio_to_simkgc": round(step_seconds["simkgc"] / step_seconds["ours"], 2),
        "encoder": kermit.encoder,
        "precision": str(resolve_dtype(kermit.training.precision, context.device)),
        "seconds_per_step": {name: round(value, 3) for name, value in step_seconds.items()},
        "facts_per_second": {
            name: round(fact_count / steps_per_epoch / value, 1) for name, value in step_seconds.items()
        },
    }
    if not seconds:
        return result

    baseline_step_count = max(1, round(seconds / step_seconds["sentence_transformers"]))
    our_step_count = max(1, int(baseline_step_count * result["ratio"]))
    training = kermit.training.model_copy(update={"max_steps": our_step_count, "epochs": our_step_count})
    with tempfile.TemporaryDirectory() as temporary_directory:
        mrr = train_task(create_task(0), training, 0, context, Directory(temporary_directory)).validations[-1].metric
    baseline_mrr = baselines.compute_sentence_transformers_mrr(baseline_step_count)
    return result | {
        "steps_in_equal_time": {"ours": our_step_count, "sentence_transformers": baseline_step_count},
        "mrr": {"ours": round(mrr, 4), "sentence_transformers": round(baseline_mrr, 4)},
    }
