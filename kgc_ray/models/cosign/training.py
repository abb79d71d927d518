"""Training COSIGN: rules, paths, collector, organizer, generator. A resumed run skips the finished steps."""

import json
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from kgc_ray.errors import InputError, LlmError
from kgc_ray.graph.facts import Facts
from kgc_ray.llm.online_client import OnlineLlmClient
from kgc_ray.llm.settings import LlmConfig
from kgc_ray.models.context import TrainingContext
from kgc_ray.models.cosign.collection import fit_path_finder, make_path_stage
from kgc_ray.models.cosign.collector import Collector
from kgc_ray.models.cosign.contexts import PADDING_INDEX, PathBatch
from kgc_ray.models.cosign.examples import MaskedQueries
from kgc_ray.models.cosign.generator import Generator, GeneratorContext, GeneratorInputs
from kgc_ray.models.cosign.inputs import T5InputBuilder
from kgc_ray.models.cosign.llm_reranker import LlmReranker
from kgc_ray.models.cosign.module_training import train_module
from kgc_ray.models.cosign.organizer import Organizer
from kgc_ray.models.cosign.plan import ExampleSplit, Plan, Throughput, make_plan
from kgc_ray.models.cosign.prompts import TeacherPrompts
from kgc_ray.models.cosign.recall import compute_context_recall, compute_retrieval_recall
from kgc_ray.models.cosign.scorer import CosignScorer
from kgc_ray.models.cosign.settings import DEFAULT_CPU_BUDGET_SECONDS, CosignSettings, T5ModuleSettings
from kgc_ray.models.cosign.stages import PassageGenerationStage, PathScoringStage, load_t5_module
from kgc_ray.models.cosign.t5_module import T5Module
from kgc_ray.nn.pretrained import fetch_pretrained
from kgc_ray.nn.tokenizer import Tokenizer
from kgc_ray.progress import log
from kgc_ray.shards import map_to_shards, read_shards
from kgc_ray.stages import BatchStage, Stage
from kgc_ray.storage import Directory

_PLAN_FILE = "plan.json"
_PASSAGES_FILE = "teacher.json"
_PLANNING_SAMPLE_SIZE = 256  # examples whose token counts estimate the cost of all
_CPU_BATCH_SIZE = 128  # queries per call of a collector's or an organizer's stage
_GPU_BATCH_SIZE = 2_048  # the same on a GPU


def train_cosign(context: TrainingContext) -> None:
    """Train COSIGN's modules and finalize the model."""
    graph = context.graph
    settings = context.recipe.get_group(CosignSettings)
    tokenizer = Tokenizer.from_pretrained(fetch_pretrained(settings.t5))
    input_builder = T5InputBuilder(graph.train, graph.train, tokenizer, settings)
    finder = fit_path_finder(graph, context.recipe, context.runner, context.work_directory)
    generator_context = GeneratorContext(finder, input_builder)
    run = _TrainingRun(context, settings, generator_context)
    training_examples = MaskedQueries.from_training_facts(graph, context.recipe.seed)
    plan = run.load_or_make_plan(training_examples[:_PLANNING_SAMPLE_SIZE])
    split = ExampleSplit.from_plan(training_examples, plan, settings)
    run.record_example_counts(split, len(training_examples), min(plan.test, context.test_fact_count))

    # The validation queries are appended to the training examples, so that both pass through the same stages.
    valid_facts = graph.valid.sample(settings.generator.validation_facts)
    valid_queries, valid_answers = valid_facts.to_queries()
    examples = training_examples.concatenate(MaskedQueries.from_queries(valid_queries))
    valid_rows = len(training_examples) + np.arange(len(valid_queries))
    collector_rows = [training_rows for training_rows, _ in split.collector_folds]
    paths = run.collect_paths(
        examples, np.concatenate([split.organizer_rows, split.generator_rows, valid_rows, *collector_rows])
    )
    collector_directory = run.rerank_paths(examples, paths, split.collector_folds, valid_rows)
    inputs = GeneratorInputs(examples, paths)
    organizer_directory = generator_directory = None
    if settings.organize:
        assert context.llm
        organizer_directory = run.distill_organizer(inputs[split.organizer_rows], context.llm)
        inputs = run.generate_passages(inputs, organizer_directory, np.concatenate([split.generator_rows, valid_rows]))
    if settings.context != "none":
        run.record_recall(valid_facts, inputs[valid_rows], valid_answers)
    if settings.answerer == "t5":
        task_arguments = (
            generator_context,
            inputs[split.generator_rows],
            inputs[valid_rows],
            valid_answers,
            graph.full_graph,
        )
        generator_directory = run.train_module("generator", Generator, settings.generator, task_arguments)

    # The closure is pickled, so it must not refer to `context` or `run`, which hold the runner.
    finalizer, record = context.finalizer, run.record
    llm, cache_directory = context.llm, context.llm_cache_directory

    def load_and_finalize() -> None:
        """The modules are loaded here, so that only the process that scores with them holds GPU memory."""
        scorer = CosignScorer(
            generator_context,
            load_t5_module(Collector, collector_directory) if collector_directory else None,
            load_t5_module(Organizer, organizer_directory) if organizer_directory else None,
            load_t5_module(Generator, generator_directory)
            if generator_directory
            else LlmReranker(OnlineLlmClient(llm, cache_directory) if llm else None),
        )
        finalizer.finalize_model(scorer, record, plan.test, plan.calibration)

    context.runner.call(load_and_finalize, context.work_directory)


@dataclass(frozen=True)
class _TrainingRun:
    """The steps of `train_cosign`. Each stores its result in the work directory."""

    context: TrainingContext
    settings: CosignSettings
    generator_context: GeneratorContext
    record: dict[str, Any] = field(default_factory=dict)  # the manifest's `training`

    def load_or_make_plan(self, sample: MaskedQueries) -> Plan:
        """The plan is stored, because it depends on measured speeds and a resumed run must keep it."""
        runner, work_directory = self.context.runner, self.context.work_directory
        if not work_directory.has_file(_PLAN_FILE):
            measure = partial(Throughput.from_measurement, self.settings.generator.precision)
            throughput = runner.train(measure, work_directory) if runner.has_gpu else measure()
            has_paths = self.settings.context != "none"
            paths = self.generator_context.finder(sample) if has_paths else PathBatch.empty(len(sample), 1, 1)
            budget = self.context.recipe.time_budget or (None if runner.has_gpu else DEFAULT_CPU_BUDGET_SECONDS)
            plan = make_plan(self.generator_context, sample, paths, budget, throughput)
            work_directory.write_json(_PLAN_FILE, plan.model_dump())
        return Plan(**work_directory.read_json(_PLAN_FILE))

    def record_example_counts(self, split: ExampleSplit, available_count: int, test_fact_count: int) -> None:
        """Log and record how many of the `available_count` training examples each module gets."""
        counts = {
            "collector": len(split.collector_folds[0][0]) if split.collector_folds else 0,
            "organizer": len(split.organizer_rows),
            "generator": len(split.generator_rows),
        }
        self.record.update(
            examples=counts | {"available": available_count},
            collector_folds=len(split.collector_folds),
            test_facts=test_fact_count,
        )
        summary = ", ".join(f"the {name} gets {count:,}" for name, count in counts.items())
        log.info(f"Of {available_count:,} training examples, {summary}. --time-budget changes these.")

    def record_recall(self, valid_facts: Facts, inputs: GeneratorInputs, answers: np.ndarray) -> None:
        """Log and record the fraction of validation answers that remain in the context after each step."""
        recall = compute_retrieval_recall(self.generator_context.finder, valid_facts)
        recall |= compute_context_recall(self.generator_context.input_builder, inputs, answers)
        summary = ", ".join(f"{step} {fraction:.1%}" for step, fraction in recall.items())
        log.info(f"Validation answers in the context: {summary}.")
        self.record["recall"] = recall

    def collect_paths(self, examples: MaskedQueries, rows: np.ndarray) -> PathBatch:
        """Return a batch with one row per example, which has paths for `rows` and is empty elsewhere."""
        if self.settings.context == "none":
            return PathBatch.empty(len(examples), 1, 1)
        paths = PathBatch.empty(len(examples), self.settings.paths.budget, self.settings.paths.hops)
        rows = np.unique(rows)
        rows_by_relation = rows[examples.queries[rows].argsort_by_relation()]
        stage = make_path_stage(self.generator_context.finder, examples)
        directory = self.context.work_directory / "paths"
        map_to_shards(self.context.runner, stage, rows_by_relation, directory, "Collecting paths")
        paths[rows] = PathBatch.from_table(read_shards(directory))
        return paths

    def rerank_paths(
        self,
        examples: MaskedQueries,
        paths: PathBatch,
        folds: list[tuple[np.ndarray, np.ndarray]],
        valid_rows: np.ndarray,
    ) -> Directory | None:
        """Train one collector per fold, and reorder `paths` in place with the collectors' scores.

        Each fold is (rows to train on, rows to rerank). The first collector also reranks `valid_rows` and becomes the
        model's. Returns its directory, or None if there are no folds.
        """
        reranked = []
        directories = []
        for fold_index, (training_rows, scored_rows) in enumerate(folds):
            training_rows = training_rows[paths.ends[training_rows, 0] != PADDING_INDEX]
            if not len(training_rows):
                raise InputError("No training example has a path for the collector. Add --set context=pruned.")
            task_arguments = (self.generator_context.input_builder, examples[training_rows], paths[training_rows])
            name = f"collector-{fold_index + 1}"
            directories.append(self.train_module(name, Collector, self.settings.collector, task_arguments))
            scored_rows = np.sort(scored_rows if fold_index else np.concatenate([scored_rows, valid_rows]))
            if len(scored_rows):
                inputs = GeneratorInputs(examples, paths)[scored_rows]
                table = self._run_stage(PathScoringStage, directories[-1], inputs, "Scoring paths")
                reranked.append((scored_rows, PathBatch.from_table(table)))
        for rows, reranked_paths in reranked:  # after the loop, so that every collector trains on the original order
            paths[rows] = reranked_paths
        return directories[0] if directories else None

    def distill_organizer(self, inputs: GeneratorInputs, llm: LlmConfig) -> Directory:
        """Train the organizer on passages that the teacher `llm` writes for `inputs`, and return its directory.

        Only examples whose paths reach the answer are sent: for the others, the teacher would have to invent facts.
        """
        input_builder = self.generator_context.input_builder
        work_directory = self.context.work_directory
        paths = input_builder.select_paths(inputs.paths)
        rows = np.flatnonzero(paths.contains_answers(inputs.examples.answers))
        if not work_directory.has_file(_PASSAGES_FILE):  # a resumed run must train on the same passages
            examples = inputs.examples[rows]
            max_tokens = self.settings.organizer.passage_tokens
            prompts = TeacherPrompts(input_builder.graph, examples.queries, paths[rows], examples.answers, max_tokens)
            responses, stats = self.context.create_llm_client()(llm, prompts, "Passages")
            if not stats.done:
                reasons = "; ".join(stats.errors) or "no path reaches an answer, or --max-calls is 0"
                raise LlmError(f"{llm} wrote no usable passage: {reasons}. Choose another, or leave --llm out.")
            texts = [response and json.loads(response)["passage"] for response in responses]
            work_directory.write_json(_PASSAGES_FILE, {"tally": stats.model_dump(), "texts": texts})
        stored = work_directory.read_json(_PASSAGES_FILE)
        self.record["teacher"] = {"llm": str(llm)} | stored["tally"]
        log.info(f"The teacher wrote {stored['tally']['done']:,} usable passages for {len(rows):,} prompts.")
        inputs = inputs[rows[np.flatnonzero([bool(text) for text in stored["texts"]])]]
        passages = [text for text in stored["texts"] if text]
        task_arguments = (input_builder, inputs.examples.queries, inputs.paths, passages)
        return self.train_module("organizer", Organizer, self.settings.organizer, task_arguments)

    def generate_passages(self, inputs: GeneratorInputs, organizer: Directory, rows: np.ndarray) -> GeneratorInputs:
        """Return `inputs` with the stored organizer's passages for `rows`, which must be in ascending order."""
        table = self._run_stage(PassageGenerationStage, organizer, inputs[rows], "Writing passages")
        passages = PassageGenerationStage.read_passages(table)
        lengths = np.zeros(len(inputs), np.int64)
        lengths[rows] = passages.lengths
        return replace(inputs, passages=replace(passages, lengths=lengths))

    def train_module(
        self, name: str, cls: type[T5Module], settings: T5ModuleSettings, task_arguments: tuple[Any, ...]
    ) -> Directory:
        """Train a module, add its training record under `name`, and return its directory."""
        directory, self.record[name] = train_module(self.context, name, cls, settings, task_arguments)
        return directory

    def _run_stage(
        self, cls: type[BatchStage], module_directory: Directory, inputs: GeneratorInputs, label: str
    ) -> pa.Table:
        """Return the output of the stage `cls`, with the module in `module_directory`, for all rows of `inputs`."""
        runner = self.context.runner
        arguments = (module_directory, self.generator_context.input_builder, inputs.examples.queries, inputs.paths)
        batch_size = _GPU_BATCH_SIZE if runner.has_gpu else _CPU_BATCH_SIZE
        stage = Stage(cls, arguments, batch_size, gpu_count=int(runner.has_gpu))
        output_directory = module_directory.get_sibling("-output")
        map_to_shards(runner, stage, np.arange(len(inputs)), output_directory, label)
        return read_shards(output_directory)
