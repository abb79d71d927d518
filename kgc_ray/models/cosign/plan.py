"""Divides a time budget into example counts for COSIGN's stages, and assigns training examples to the stages.

No model produces the next stage's inputs for examples that it was trained on.
"""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel

from kgc_ray.calibration.fit import SCORED_PER_ANSWERED_QUERY
from kgc_ray.errors import InputError
from kgc_ray.models.cosign.contexts import PathBatch
from kgc_ray.models.cosign.examples import MaskedQueries
from kgc_ray.models.cosign.generator import GeneratorContext, GeneratorInputs
from kgc_ray.models.cosign.settings import CosignSettings, T5ModuleSettings
from kgc_ray.models.cosign.t5 import TokenFlops, load_t5_config
from kgc_ray.models.cosign.t5_module import get_inference_dtype, get_training_dtype
from kgc_ray.nn.pretrained import fetch_pretrained
from kgc_ray.training import hardware
from kgc_ray.training.distributed_context import DistributedContext
from kgc_ray.training.settings import Precision

_BUDGET_FRACTIONS = {"collector": 0.1, "organizer": 0.1, "generator": 0.55, "test": 0.15, "calibration": 0.1}
_MIN_EXAMPLES = 32  # lower bound of a model's examples and of the calibration queries, whatever the budget
_MIN_TEST_FACTS = 100  # lower bound of the test facts, whatever the budget
_OPTIMIZER_STEP_TOKENS = 200  # an optimizer step takes as long as training on this many input tokens
_LABEL_TOKENS = 5  # the assumed mean length of an entity label
_COLLECTOR_FOLDS = 3  # used if too few examples are left for one collector to train on
_UNLIMITED = 2**40  # a count that exceeds any graph


class Plan(BaseModel):
    """Upper bounds of each model's training examples, of the test facts and of the calibration queries."""

    collector: int
    organizer: int
    generator: int
    test: int
    calibration: int


@dataclass(frozen=True)
class Throughput:
    """Floating-point operations per second, in the dtype and on the workers that each type of work uses."""

    training: float
    preprocessing: float  # inference on every worker: the collector's and the organizer's, for the generator's examples
    ranking: float  # inference on one worker: calibration and the test

    @classmethod
    def from_measurement(cls, precision: Precision) -> Self:
        """Measure this process's device, assuming that every worker of its process group has the same."""
        device = hardware.get_default_device()
        world_size = DistributedContext.from_process_group().world_size
        training = hardware.estimate_training_flops(device, get_training_dtype(precision, device))
        inference = hardware.estimate_training_flops(device, get_inference_dtype(precision, device))
        return cls(training * world_size, inference * world_size, inference)


@dataclass(frozen=True)
class _ExampleFlops:
    """The estimated floating-point operations of one example."""

    training: dict[str, float]  # by model, over all epochs; 0 for one that is disabled
    preprocessing: float  # inference of the collector and the organizer
    ranking: float  # preprocessing and beam search


def make_plan(
    context: GeneratorContext,
    sample: MaskedQueries,
    sample_paths: PathBatch,
    time_budget: float | None,
    throughput: Throughput,
) -> Plan:
    """Return the counts that fit `time_budget` seconds, estimated from the token counts of `sample`.

    A count or a model's own time budget in the settings takes precedence. With no budget, counts are unlimited.
    """
    settings = context.input_builder.settings
    flops = _estimate_example_flops(context, sample, sample_paths)

    def resolve_count(
        stage: str, configured: int | Literal["all"] | None, example_seconds: float, min_count: int
    ) -> int:
        if configured or not time_budget:
            return configured if isinstance(configured, int) else _UNLIMITED
        return max(min_count, int(_BUDGET_FRACTIONS[stage] * time_budget / example_seconds))

    counts = dict.fromkeys(flops.training, 0)
    for name, training_flops in flops.training.items():
        if not training_flops:
            continue
        module_settings: T5ModuleSettings = getattr(settings, name)
        configured = module_settings.examples
        if not configured and module_settings.time_budget:
            configured = max(_MIN_EXAMPLES, int(module_settings.time_budget * throughput.training / training_flops))
        example_seconds = training_flops / throughput.training
        if name != "collector":
            example_seconds += flops.preprocessing / throughput.preprocessing
        counts[name] = resolve_count(name, configured, example_seconds, _MIN_EXAMPLES)
    if settings.answerer != "t5":
        counts["generator"] = 0
    query_seconds = flops.ranking / throughput.ranking
    return Plan(
        **counts,
        test=resolve_count("test", settings.test_facts, 2 * query_seconds, _MIN_TEST_FACTS),
        calibration=resolve_count(
            "calibration", settings.calibration_queries, SCORED_PER_ANSWERED_QUERY * query_seconds, _MIN_EXAMPLES
        ),
    )


def _estimate_example_flops(context: GeneratorContext, sample: MaskedQueries, paths: PathBatch) -> _ExampleFlops:
    settings = context.input_builder.settings
    directory = fetch_pretrained(settings.t5)
    t5_flops = TokenFlops.from_config(load_t5_config(directory))
    mean_input_tokens = context.build_encoder_inputs(GeneratorInputs(sample, paths)).lengths.mean()
    encoding = t5_flops.per_input_token * mean_input_tokens
    preprocessing = 0.0
    training = {"collector": 0.0, "organizer": 0.0}
    if settings.context == "collected":
        collector_flops = TokenFlops.from_config(load_t5_config(directory, settings.collector.layers))
        lengths = context.input_builder.build_collector_inputs(sample.queries, paths).lengths
        path_counts = paths.has_path.sum(axis=1)
        path_encoding = collector_flops.per_input_token * lengths.sum() / max(len(lengths), 1)
        per_path = path_encoding + collector_flops.per_output_token
        preprocessing += per_path * path_counts.mean()
        forward = per_path * np.minimum(path_counts, settings.collector.negatives + 1).mean()
        training["collector"] = _estimate_training_flops(settings.collector, forward, collector_flops)
    if settings.organize:
        forward = encoding + settings.organizer.passage_tokens * (t5_flops.per_output_token + t5_flops.lm_head)
        preprocessing += forward
        training["organizer"] = _estimate_training_flops(settings.organizer, forward, t5_flops)
    label_decoding = _LABEL_TOKENS * t5_flops.per_output_token
    training["generator"] = _estimate_training_flops(settings.generator, encoding + label_decoding, t5_flops)
    return _ExampleFlops(training, preprocessing, preprocessing + encoding + settings.beam * label_decoding)


def _estimate_training_flops(settings: T5ModuleSettings, forward_flops: float, token_flops: TokenFlops) -> float:
    """Return one example's cost over all epochs. A backward pass costs twice its `forward_flops`."""
    optimizer_flops = _OPTIMIZER_STEP_TOKENS * token_flops.per_input_token / settings.batch_size
    return 3 * settings.epochs * (forward_flops + optimizer_flops)


@dataclass(frozen=True)
class ExampleSplit:
    """The rows of the training examples that each model trains on."""

    organizer_rows: np.ndarray
    generator_rows: np.ndarray  # have no query and no fact in common with `organizer_rows`
    collector_folds: list[tuple[np.ndarray, np.ndarray]]  # a collector's training rows, and the rows it then reranks

    @classmethod
    def from_plan(cls, examples: MaskedQueries, plan: Plan, settings: CosignSettings) -> Self:
        """Split the shuffled `examples` within the counts of `plan`. Raises `InputError` if the generator gets none."""
        _, query_indices = examples.queries.deduplicate()
        first_rows = np.sort(np.unique(query_indices, return_index=True)[1])  # one for each distinct query
        organizer_rows = first_rows[: min(plan.organizer, int(settings.organizer.share * len(first_rows)))]
        generator_rows = examples.find_disjoint_rows(organizer_rows)[: plan.generator]
        reranked_rows = np.concatenate([organizer_rows, generator_rows])
        folds = []
        if plan.collector:
            unused_count = len(examples.find_disjoint_rows(reranked_rows))
            fold_count = 1 if unused_count >= min(plan.collector, len(examples) / 4) else _COLLECTOR_FOLDS
            query_folds = np.random.default_rng(0).integers(fold_count, size=len(first_rows))
            row_folds = query_folds[query_indices[reranked_rows]]
            for fold in range(row_folds.max(initial=0) + 1):
                rows = reranked_rows[row_folds == fold]
                folds.append((examples.find_disjoint_rows(rows)[: plan.collector], rows))
        if plan.generator and not len(generator_rows):
            raise InputError(
                f"With organizer.share={settings.organizer.share}, no example is left for the generator. Lower it."
            )
        return cls(organizer_rows, generator_rows, folds)
