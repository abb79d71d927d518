"""One stage of a trial, on a worker: train a model, and measure its validation MRR."""

import logging
import time
from dataclasses import dataclass

from kgc_ray.graph.graph import SplitGraph
from kgc_ray.models.context import Overrides
from kgc_ray.models.registry import get_method
from kgc_ray.pipeline.recipe import resolve_recipe
from kgc_ray.pipeline.train import train
from kgc_ray.pipeline.tune_results import Trial
from kgc_ray.progress import log
from kgc_ray.runner import LocalRunner
from kgc_ray.storage import Directory


@dataclass(frozen=True)
class TrialTrainer:
    """Everything that a worker receives."""

    graph: SplitGraph  # without test facts
    overrides: Overrides  # of every trial
    enrichment: str | None
    work_directory: Directory  # for checkpoints, from which an interrupted stage resumes

    def __call__(self, trial: Trial, index: int) -> tuple[float, float]:
        """Run the `index`th of the stages that `trial` lacks, and return its validation MRR and its duration."""
        start_time = time.monotonic()
        stage = len(trial.mrrs) + index
        overrides = self.overrides | trial.settings | {"seed": trial.seed}
        has_gpu = LocalRunner().has_gpu
        recipe = resolve_recipe(overrides, gpu=has_gpu)
        method = get_method(recipe.method)
        if (fraction := trial.fractions[stage]) < 1:
            overrides |= method.scale_training(recipe, self.graph.train, fraction, has_gpu=has_gpu)
        overrides |= method.trial_settings

        directory = self.work_directory / f"trial-{trial.number}-seed-{trial.seed}-stage-{stage}"
        # Trial 0 shows the warnings about the graph once.
        log.setLevel(logging.WARNING if trial.number == stage == 0 and len(trial.fractions) > 1 else logging.ERROR)
        ranker = train(self.graph, directory / "model", settings=overrides, enrichment=self.enrichment, force=True)
        mrr = ranker.manifest.training.get("validation_mrr")
        if mrr is None:
            mrr = ranker.evaluate("valid", sample=method.tuning_validation_facts, baselines=False).mrr
        directory.delete_tree()
        return float(mrr), time.monotonic() - start_time
