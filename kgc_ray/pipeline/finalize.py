"""The end of every training run: calibrate the scorer, evaluate it on the test facts, and write the model."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from kgc_ray.calibration.fit import fit_calibration
from kgc_ray.calibration.model import Calibration
from kgc_ray.evaluation.evaluator import Evaluation, evaluate_folds, evaluate_scorer
from kgc_ray.evaluation.scope import EvaluationScope
from kgc_ray.graph.facts import Facts
from kgc_ray.graph.graph import SplitGraph
from kgc_ray.inference.model_directory import Manifest, Model, get_library_versions, write_model
from kgc_ray.models.context import BaseRecipe
from kgc_ray.models.registry import get_method
from kgc_ray.pipeline.update_log import LOG_FILE, LOG_KEY
from kgc_ray.progress import log, log_duration
from kgc_ray.scorer import Scorer
from kgc_ray.storage import Directory
from kgc_ray.training.curves import read_curves


@dataclass(frozen=True)
class ModelFinalizer:
    """The pipeline's implementation of `kgc_ray.models.context.Finalizer`."""

    _graph: SplitGraph  # with the test facts
    _development_graph: SplitGraph  # without them; the method trains on this one
    _recipe: BaseRecipe
    _work_directory: Directory
    _output_directory: Directory
    _start_time: float = field(default_factory=time.time)  # Unix time, since a worker may compute the duration

    def precompute_embeddings(self, scorer: Scorer) -> None:
        """Fill the caches of `scorer`, which are saved with it, so that predicting encodes no entity."""
        for graph in (self._graph.train, self._graph.full_graph):
            scorer.bind_graph(graph).precompute_embeddings()

    def finalize_model(
        self,
        scorer: Scorer,
        training_record: dict[str, Any],
        max_test_facts: int | None = None,
        calibration_queries: int | None = None,
        *,
        max_validation_facts: int | None = None,
        folds: Sequence[tuple[Scorer, Facts]] = (),
    ) -> None:
        """Calibrate and evaluate `scorer`, which is bound to the development graph, and write the model directory."""
        with log_duration("Calibrating"):
            calibration = fit_calibration(scorer, self._development_graph, calibration_queries)
        scorer = scorer.bind_graph(self._graph.train)
        if max_validation_facts:
            training_record = training_record | {"validation_mrr": self._validate(scorer, max_validation_facts)}
        test, test_without_llm_text = self._evaluate_test_split(scorer, calibration, max_test_facts)
        if self._work_directory.has_file(LOG_FILE):
            training_record = training_record | {LOG_KEY: self._work_directory.read_json(LOG_FILE)}
        manifest = Manifest(
            method=self._recipe.method,
            seed=self._recipe.seed,
            settings=self._recipe.model_dump(mode="json"),
            data_hash=self._graph.compute_fingerprint(),
            versions=get_library_versions(),
            curves=read_curves(self._work_directory, self._recipe.method),
            cross_validation=self._cross_validate(scorer, folds) if folds else None,
            test=test,
            test_without_llm_text=test_without_llm_text,
            training=training_record | {"seconds_since_last_start": round(time.time() - self._start_time, 1)},
        )
        write_model(Model(manifest, self._graph, scorer, calibration), self._output_directory)

    @cached_property
    def _scope(self) -> EvaluationScope:
        return EvaluationScope.from_names(self._graph.train, target_relations=self._recipe.target_relations)

    def _validate(self, scorer: Scorer, max_facts: int) -> float:
        """Log and return the MRR that `kgc evaluate --split valid --sample max_facts` gives."""
        with log_duration("Validating"):
            mrr = evaluate_scorer(scorer, self._graph, "valid", sample=max_facts, scope=self._scope).mrr
        is_sample = len(self._development_graph.valid) > max_facts
        log.info(f"Validation MRR: {mrr:.4f}{f', with --sample {max_facts}' if is_sample else ''}.")
        return mrr

    def _cross_validate(self, scorer: Scorer, folds: Sequence[tuple[Scorer, Facts]]) -> Evaluation:
        """Return the metrics of `folds` and of the validation facts together."""
        # The folds' graphs lack the entities that only test facts have.
        bound_folds = [
            (fold_scorer.bind_graph(replace(self._graph.train, facts=fold_scorer.graph.facts)), facts)
            for fold_scorer, facts in [*folds, (scorer, self._development_graph.valid)]
        ]
        with log_duration("Cross-validating"):
            return evaluate_folds(bound_folds, self._graph, self._scope)

    def _evaluate_test_split(
        self, scorer: Scorer, calibration: Calibration, max_facts: int | None
    ) -> tuple[Evaluation | None, Evaluation | None]:
        """Return the test metrics, and those without LLM text if `scorer` uses any. None without test facts."""
        fact_count = len(self._scope.select_facts(self._graph.test))
        if not fact_count:
            return None, None
        if max_facts and fact_count > max_facts:
            log.info(f"Ranking {max_facts:,} of the {fact_count:,} test facts. `kgc evaluate` ranks them all.")
        evaluate = partial(
            evaluate_scorer,
            graph=self._graph,
            calibration=calibration,
            sample=max_facts,
            scope=self._scope,
            baselines=True,
        )
        with log_duration("Evaluating"):
            metrics = evaluate(scorer)
            scorer_without_text = get_method(self._recipe.method).disable_llm_text(scorer)
            return metrics, evaluate(scorer_without_text) if scorer_without_text else None
