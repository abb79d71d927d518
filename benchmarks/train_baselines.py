"""Baseline trainers for KERMIT's bi-encoder, with the same encoder, precision, optimizer and truncated text."""

import copy
import itertools
import tempfile
from contextlib import suppress
from functools import cached_property

import numpy as np
import torch
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer
from transformers import TrainerCallback

from benchmarks.steps import StepTimer, StopBenchmark
from kgc_ray.models.kermit.enrichment import Enrichment
from kgc_ray.models.kermit.fit import build_task
from kgc_ray.models.kermit.inputs import KermitInputBuilder
from kgc_ray.nn.encoder import TextEncoder
from kgc_ray.nn.pretrained import fetch_pretrained
from kgc_ray.nn.tokenizer import Tokenizer
from kgc_ray.training import hardware
from kgc_ray.training.distributed_context import DistributedContext


class BaselineTrainers:
    """sentence-transformers' trainer and SimKGC's recipe, on a `SplitGraph` with `KermitSettings`."""

    def __init__(self, split_graph, settings):
        self._split_graph = split_graph
        self._settings = settings
        self._encoder_directory = fetch_pretrained(settings.encoder)
        self._device = hardware.get_default_device()
        self._dtype = hardware.resolve_dtype(settings.training.precision, self._device)

    def time_sentence_transformers(self, step_count, seed):
        """Return the seconds per step of sentence-transformers' trainer."""
        timer = StepTimer(step_count)
        callback = TrainerCallback()
        callback.on_step_begin = timer
        with suppress(StopBenchmark):
            self._train_sentence_transformer(step_count + 2, seed, [callback])
        return timer.seconds_per_step

    def compute_sentence_transformers_mrr(self, step_count):
        """Train for `step_count` steps, and return the MRR of our validation with that encoder on both sides."""
        context = DistributedContext.from_process_group()
        task = build_task(self._split_graph, Enrichment.empty(), self._settings, 0, context)
        encoder = TextEncoder(self._train_sentence_transformer(step_count, 0, [])[0].auto_model)
        task.model.query_encoder = task.model.entity_encoder = encoder
        return task.eval().compute_validation_metric()

    def time_simkgc(self, step_count, seed):
        """Return the seconds per step with three padded passes: query, answer, and query entity as a self-negative."""
        query_encoder = self._create_model().train()
        entity_encoder = copy.deepcopy(query_encoder)
        optimizer = torch.optim.AdamW([*query_encoder.parameters(), *entity_encoder.parameters()], fused=True)
        batch_size = self._settings.training.batch_size
        texts = self._sample_texts((step_count + 1) * batch_size, seed)
        timer = StepTimer(step_count)

        def encode_batch(model, column, start):
            tokens = model.tokenizer(texts[column][start : start + batch_size], padding=True, return_tensors="pt")
            return torch.nn.functional.normalize(model(dict(tokens.to(self._device)))["sentence_embedding"])

        with suppress(StopBenchmark):
            for start in itertools.count(0, batch_size):
                timer()
                with hardware.autocast(self._device, self._dtype):
                    queries = encode_batch(query_encoder, "anchor", start)
                    answers = encode_batch(entity_encoder, "positive", start)
                    query_entities = encode_batch(entity_encoder, "query_entity", start)
                    self_scores = (queries * query_entities).sum(dim=1, keepdim=True)
                    logits = torch.cat([queries @ answers.T, self_scores], dim=1)
                loss = -(logits / self._settings.temperature).log_softmax(dim=1).diagonal().mean()
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        return timer.seconds_per_step

    def _create_model(self):
        settings = self._settings
        dropouts = {"hidden_dropout_prob": settings.dropout, "attention_probs_dropout_prob": settings.attention_dropout}
        max_length = settings.entity_tokens + settings.relation_tokens + 3  # [CLS] and two [SEP]
        transformer = Transformer(str(self._encoder_directory), max_seq_length=max_length, config_kwargs=dropouts)
        return SentenceTransformer(modules=[transformer, Pooling(transformer.get_embedding_dimension(), "mean")])

    def _train_sentence_transformer(self, step_count, seed, callbacks):
        model = self._create_model()
        training = self._settings.training
        with tempfile.TemporaryDirectory() as temporary_directory:
            arguments = SentenceTransformerTrainingArguments(
                temporary_directory,
                max_steps=step_count,
                per_device_train_batch_size=training.batch_size,
                learning_rate=training.learning_rate,
                warmup_steps=int(training.warmup_share * step_count),
                optim="adamw_torch_fused",
                bf16=self._dtype == torch.bfloat16,
                fp16=self._dtype == torch.float16,
                use_cpu=not torch.cuda.is_available(),
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
            )
            texts = self._sample_texts(step_count * training.batch_size, seed)
            pairs = Dataset.from_dict(texts).remove_columns("query_entity")
            loss = MultipleNegativesRankingLoss(model, scale=1 / self._settings.temperature)
            SentenceTransformerTrainer(model, arguments, pairs, loss=loss, callbacks=callbacks).train()
        return model

    def _sample_texts(self, count, seed):
        """Return `count` random examples by column, truncated to our token budgets and decoded back to text."""
        builder = self._input_builder
        queries, answers = self._split_graph.train.facts.to_queries()
        rows = np.resize(np.random.default_rng(seed).permutation(len(queries)), count)
        columns = {
            "anchor": builder.build_query_inputs(queries[rows], builder.tokenize_predicted_texts([""] * count)),
            "positive": builder.build_entity_inputs(answers[rows]),
            "query_entity": builder.build_entity_inputs(queries.entities[rows]),
        }
        decode_batch = builder.tokenizer.backend.decode_batch
        return {
            name: decode_batch([tokens[row][1:-1].tolist() for row in range(count)], skip_special_tokens=False)
            for name, tokens in columns.items()
        }

    @cached_property
    def _input_builder(self):
        tokenizer = Tokenizer.from_pretrained(self._encoder_directory)
        return KermitInputBuilder(self._split_graph.train, tokenizer, self._settings, Enrichment.empty())
