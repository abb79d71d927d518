"""Fitting KERMIT on one worker of a process group: the encoders first, then the proximity bonus."""

from dataclasses import replace

from kgc_ray.graph.graph import SplitGraph
from kgc_ray.models.kermit.enrichment import Enrichment
from kgc_ray.models.kermit.inputs import KermitInputBuilder
from kgc_ray.models.kermit.model import BiEncoder
from kgc_ray.models.kermit.proximity import choose_proximity
from kgc_ray.models.kermit.scorer import KermitScorer
from kgc_ray.models.kermit.settings import KermitSettings
from kgc_ray.models.kermit.task import KermitTask
from kgc_ray.nn.pretrained import fetch_pretrained
from kgc_ray.nn.tokenizer import Tokenizer
from kgc_ray.progress import log
from kgc_ray.storage import Directory
from kgc_ray.training import loop
from kgc_ray.training.checkpoints import RunState
from kgc_ray.training.distributed_context import DistributedContext


def build_task(
    graph: SplitGraph, enrichment: Enrichment, settings: KermitSettings, seed: int, context: DistributedContext
) -> KermitTask:
    """Return the training task for `graph`, with both encoders initialized from `settings.encoder`."""
    if not settings.predicted_text:
        enrichment = replace(enrichment, predicted_texts=Enrichment.empty().predicted_texts)
    encoder_directory = fetch_pretrained(settings.encoder)
    tokenizer = Tokenizer.from_pretrained(encoder_directory)
    input_builder = KermitInputBuilder(graph.train, tokenizer, settings, enrichment)
    model = BiEncoder.from_pretrained(encoder_directory, settings, tokenizer)
    return KermitTask(model, input_builder, graph, seed, context)


def fit_kermit(
    graph: SplitGraph,
    enrichment: Enrichment,
    settings: KermitSettings,
    seed: int,
    context: DistributedContext,
    checkpoint_directory: Directory,
) -> tuple[KermitScorer, RunState]:
    """Train, or resume from `checkpoint_directory`, and return the scorer and the final state of the training loop.

    Every worker must call this, with a `graph` that has no test facts. Only rank 0's scorer has the proximity bonus.
    """
    task = build_task(graph, enrichment, settings, seed, context)
    state = loop.train_task(task, settings.training, seed, context, checkpoint_directory)
    # If the last weights are the best, the last validation has already encoded every entity with them.
    scorer = (state.best.step == state.step and task.last_validated_scorer) or task.build_scorer()
    if not context.is_rank_zero:
        return scorer, state
    proximity = choose_proximity(scorer.compute_text_scores, scorer.batch_size, graph, settings)
    hops, bonus = proximity.usual
    log.info(f"Proximity bonus: {bonus} within {hops} hop(s); {len(proximity.by_relation)} relation(s) override it.")
    return replace(scorer, proximity=proximity), state
