"""Training KERMIT on a runner's workers, as a model of its own or as a signal of the fused ranker."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from kgc_ray.graph.graph import Graph, SplitGraph
from kgc_ray.models.context import Finalizer, TrainingContext
from kgc_ray.models.kermit.enrichment import Enrichment
from kgc_ray.models.kermit.fit import fit_kermit
from kgc_ray.models.kermit.scorer import SETTINGS_FILE, KermitScorer
from kgc_ray.models.kermit.settings import KermitSettings
from kgc_ray.storage import Directory
from kgc_ray.training.checkpoints import RunState
from kgc_ray.training.distributed_context import DistributedContext

# Runs on rank 0 after training, with the trained scorer and the final state of the training loop.
_OutputWriter = Callable[[KermitScorer, RunState, DistributedContext], None]


def train_kermit(context: TrainingContext) -> None:
    """Train KERMIT, and finalize the model on rank 0."""
    settings = context.recipe.get_group(KermitSettings)
    _train_on_workers(context, settings, context.work_directory, partial(_finalize_model, context.finalizer))


def train_kermit_scorer(context: TrainingContext, settings: KermitSettings, directory: Directory) -> int:
    """Train KERMIT with `settings`, save only its scorer to `directory`, and return the number of steps."""
    write_output = partial(_save_scorer, context.encoding_graph, directory)
    return _train_on_workers(context, settings, directory.get_sibling("-checkpoints"), write_output)


def has_kermit_scorer(directory: Directory) -> bool:
    """Return whether `train_kermit_scorer` has finished writing to `directory`."""
    return directory.has_file(SETTINGS_FILE)


def load_kermit_scorer(directory: Directory, graph: Graph) -> KermitScorer:
    """Return the scorer that `train_kermit_scorer` saved to `directory`, bound to `graph`."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        return KermitScorer.load(directory.download_files(Path(temporary_directory)), graph)


def _train_on_workers(
    context: TrainingContext, settings: KermitSettings, checkpoint_directory: Directory, write_output: _OutputWriter
) -> int:
    """Train on the workers of `context.runner`, call `write_output` on rank 0, and return the number of steps."""
    train_worker = partial(
        _run_worker,
        context.graph,
        context.enrichment,
        settings,
        context.recipe.seed,
        checkpoint_directory,
        context.finalizer,
        write_output,
    )
    return context.runner.train(train_worker, checkpoint_directory)


def _run_worker(
    graph: SplitGraph,
    enrichment: Enrichment,
    settings: KermitSettings,
    seed: int,
    checkpoint_directory: Directory,
    finalizer: Finalizer,
    write_output: _OutputWriter,
) -> int:
    distributed = DistributedContext.from_process_group()
    scorer, state = fit_kermit(graph, enrichment, settings, seed, distributed, checkpoint_directory)
    if distributed.is_rank_zero:
        finalizer.precompute_embeddings(scorer)
        write_output(scorer, state, distributed)
    return state.total_steps


def _finalize_model(
    finalizer: Finalizer, scorer: KermitScorer, state: RunState, distributed: DistributedContext
) -> None:
    training_record = {
        "steps": state.total_steps,
        "best_step": state.best.step,
        "validations": [validation.model_dump() for validation in state.validations],
        "proximity": scorer.proximity.model_dump(),
        "workers": distributed.world_size,
        "device": distributed.device.type,
    }
    finalizer.finalize_model(scorer, training_record)


def _save_scorer(encoding_graph: Graph, output_directory: Directory, scorer: KermitScorer, *_: object) -> None:
    with output_directory.publish_contents(SETTINGS_FILE) as temporary_path:
        scorer.bind_graph(encoding_graph).save(temporary_path)
