"""KERMIT's task for the training loop: its batches, loss and validation metric."""

import numpy as np
import torch

from kgc_ray.evaluation.ranks import rank_batch
from kgc_ray.graph.graph import SplitGraph
from kgc_ray.graph.ragged import Ragged
from kgc_ray.models.kermit.batches import KermitBatch, KermitBatchSampler
from kgc_ray.models.kermit.enrichment import PredictedTextIndex
from kgc_ray.models.kermit.inputs import KermitInputBuilder
from kgc_ray.models.kermit.loss import compute_contrastive_loss
from kgc_ray.models.kermit.model import BiEncoder
from kgc_ray.models.kermit.proximity import Proximity
from kgc_ray.models.kermit.scorer import KermitScorer
from kgc_ray.nn.vectors import VectorCache
from kgc_ray.query_batches import iterate_batches
from kgc_ray.training import hardware
from kgc_ray.training.distributed_context import DistributedContext
from kgc_ray.training.loop import TrainingTask

_MAX_SAMPLED_STEPS = 8  # batches that are built to estimate the tokens of a step


class KermitTask(TrainingTask):
    """Trains `model` on `graph.train`. Each worker encodes a shard of a batch, and negatives span all workers."""

    out_of_memory_hint = "Add --set activation_gib=1, or 0. The batch and the loss stay the same, and the run resumes."

    def __init__(
        self,
        model: BiEncoder,
        input_builder: KermitInputBuilder,
        graph: SplitGraph,
        seed: int,
        context: DistributedContext,
    ) -> None:
        super().__init__()
        self.model = model
        self.last_validated_scorer: KermitScorer | None = None
        self._input_builder = input_builder
        self._graph = graph
        self._seed = seed
        self._context = context
        self._settings = input_builder.settings
        self._sampler = KermitBatchSampler(graph.train, self._settings, seed)
        self.steps_per_epoch = self._sampler.steps_per_epoch
        text_index = PredictedTextIndex(input_builder.enrichment.predicted_texts, graph.train)
        self._predicted_tokens = input_builder.tokenize_predicted_texts(text_index(self._sampler.queries))
        if (activation_gib := self._settings.training.activation_gib) is None:
            activation_bytes = hardware.get_activation_budget(context.device, context.world_size)
        else:
            activation_bytes = int(activation_gib * 2**30)
        model.query_encoder.activation_bytes = model.entity_encoder.activation_bytes = activation_bytes
        self._max_retained_tokens = activation_bytes // model.query_encoder.activation_bytes_per_token

    def build_inputs(self, step: int) -> tuple[KermitBatch, Ragged, Ragged]:
        """Return the batch of `step`, and the token sequences of its queries and of its entities.

        Neighbour lists omit every (query, answer) pair of the batch, which would otherwise leak the label.
        """
        batch = self._sampler[step]
        predicted_tokens = self._predicted_tokens.take(batch.query_indices)
        if self._settings.layout != "predicted-only":
            draws = np.random.default_rng([self._seed, step, 1]).random(len(predicted_tokens))
            keeps_text = draws >= self._settings.predicted_text_dropout
            predicted_tokens = predicted_tokens.truncate(predicted_tokens.lengths * keeps_text)
        rows, columns = batch.answer_mask.nonzero()
        query_inputs = self._input_builder.build_query_inputs(
            batch.queries, predicted_tokens, masked_neighbours=(rows, batch.entities[columns])
        )
        entity_inputs = self._input_builder.build_entity_inputs(
            batch.entities, masked_neighbours=(columns, batch.queries.entities[rows])
        )
        return batch, query_inputs, entity_inputs

    def forward(self, step: int) -> torch.Tensor:
        """Return this worker's loss at `step`. Its mean over workers is the mean loss of the batch's queries."""
        context = self._context
        settings = self._settings
        batch, query_inputs, entity_inputs = self.build_inputs(step)
        local_rows, is_local = context.shard_rows(query_inputs.lengths)
        local_query_inputs = query_inputs.take(local_rows)
        max_entity_tokens = self._max_retained_tokens - len(local_query_inputs.values)
        entity_embeddings = context.map_rows(
            lambda rows: self.model.entity_encoder(entity_inputs.take(rows), max_entity_tokens), entity_inputs.lengths
        )
        # Queries go last, so that the backward pass frees their activations before it recomputes any entity chunk.
        query_embeddings = self.model.query_encoder(local_query_inputs, self._max_retained_tokens)

        positive_mask, answer_mask, weights = (
            hardware.copy_to_device(array, context.device)
            for array in (batch.positive_mask[local_rows], batch.answer_mask[local_rows], is_local)
        )
        with hardware.autocast(context.device, torch.float32):  # bf16's rounding error is comparable to the margin
            cosines = query_embeddings @ entity_embeddings.T
            losses = compute_contrastive_loss(
                cosines, positive_mask, answer_mask, settings.margin, settings.temperature
            )
        return (losses * weights).sum() * context.world_size / len(query_inputs)

    def build_scorer(self) -> KermitScorer:
        """Return a scorer with the current weights. Every worker must call this, since each encodes some entities."""
        cache = VectorCache.empty(self.model.query_encoder.output_dim)
        scorer = KermitScorer(self.model, self._input_builder, cache, Proximity())
        scorer.encode_entities(self._context)
        return scorer

    def compute_validation_metric(self) -> float:
        """Return the filtered validation MRR of the encoders, without the proximity bonus."""
        context = self._context
        self.last_validated_scorer = scorer = self.build_scorer()
        queries, answers = self._graph.valid.sample(self._settings.training.validation_facts).to_queries()
        shard = slice(context.rank, None, context.world_size)
        reciprocal_rank_sum = sum(
            (1 / rank_batch(scorer.compute_text_scores(batch.queries), batch)).sum()
            for batch in iterate_batches(queries[shard], answers[shard], self._graph.full_graph, scorer.batch_size)
        )
        return context.all_reduce_sum(float(reciprocal_rank_sum)) / len(queries)

    def estimate_flops(self) -> tuple[float, float]:
        """Return the floating-point operations of one step and of one validation, over all workers."""
        samples = [self.build_inputs(step)[1:] for step in range(min(_MAX_SAMPLED_STEPS, self.steps_per_epoch))]
        query_inputs, entity_inputs = (Ragged.stack(inputs) for inputs in zip(*samples, strict=True))
        step_tokens = (len(query_inputs.values) + len(entity_inputs.values)) / len(samples)
        recomputed_tokens = max(0, step_tokens - self._max_retained_tokens * self._context.world_size)
        validation_query_count = 2 * min(len(self._graph.valid), self._settings.training.validation_facts)
        validation_tokens = (
            entity_inputs.lengths.mean() * len(self._graph.entities)
            + query_inputs.lengths.mean() * validation_query_count
        )
        forward_flops = self.model.query_encoder.flops_per_token  # a backward pass costs twice as much
        return forward_flops * (3 * step_tokens + recomputed_tokens), forward_flops * validation_tokens
