"""Constrained beam search against transformers' `generate` with a prefix callback, on equal weights and inputs."""

import time
from dataclasses import replace

import numpy as np
import torch
from transformers import T5ForConditionalGeneration

from benchmarks.paths import prepare_path_queries
from kgc_ray.memory import keep_freed_memory
from kgc_ray.models.cosign.generator import Generator, GeneratorContext, GeneratorInputs
from kgc_ray.models.cosign.inputs import T5InputBuilder
from kgc_ray.nn.pretrained import fetch_pretrained
from kgc_ray.nn.tokenizer import Tokenizer
from kgc_ray.training.hardware import get_default_device

_PREFIX_LENGTH = 2  # decoder tokens before the label: the start token and the mask sentinel


class GenerateBaseline:
    """Beam search over entity labels with `generate`, constrained by a trie of nested dicts."""

    def __init__(self, t5_directory, context):
        self._model = T5ForConditionalGeneration.from_pretrained(t5_directory).to(get_default_device())
        self._input_builder = context.input_builder
        labels = self._input_builder.labels
        self._entity_by_label = {tuple(labels[entity].tolist()): entity for entity in range(len(labels))}
        self._trie = {}
        for label in self._entity_by_label:
            node = self._trie
            for token in label:
                node = node.setdefault(token, {})

    def search_answers(self, inputs, beam_size):
        """Return entity indices and log-probabilities, each [queries, beam_size], for ragged encoder `inputs`."""
        device = self._model.device
        end_id = self._input_builder.end_id
        tokens = torch.zeros(len(inputs), inputs.lengths.max(), dtype=torch.int64)
        tokens[inputs.row_indices, inputs.positions] = torch.from_numpy(inputs.values).long()
        output = self._model.generate(
            tokens.to(device),
            attention_mask=(tokens > 0).to(device),
            decoder_input_ids=torch.tensor([[0, self._input_builder.mask_id]] * len(inputs), device=device),
            num_beams=beam_size,
            num_return_sequences=beam_size,
            length_penalty=0.0,
            max_new_tokens=int(self._input_builder.labels.lengths.max()),
            eos_token_id=end_id,
            prefix_allowed_tokens_fn=self._list_allowed_tokens,
            return_dict_in_generate=True,
            output_scores=True,
        )
        labels = (row[_PREFIX_LENGTH : row.index(end_id) + 1] for row in output.sequences.tolist())
        entities = np.array([self._entity_by_label.get(tuple(label), -1) for label in labels])
        return entities.reshape(-1, beam_size), output.sequences_scores.view(-1, beam_size).cpu().numpy()

    def _list_allowed_tokens(self, batch_index, tokens):
        node = self._trie
        for token in tokens.tolist()[_PREFIX_LENGTH:]:
            node = node.get(token, {})
        return list(node) or [self._input_builder.end_id]


@keep_freed_memory()
def run_benchmark(graph, settings, queries, rounds):
    """Decode `queries` random queries with both implementations, and return their speeds and agreement."""
    overrides = {"beam": 40} | settings | {"decoding": "constrained"}
    cosign_settings, finder, examples = prepare_path_queries(graph, overrides, queries)
    t5_directory = fetch_pretrained(cosign_settings.t5)
    tokenizer = Tokenizer.from_pretrained(t5_directory)
    context = GeneratorContext(finder, T5InputBuilder(finder.graph, finder.graph, tokenizer, cosign_settings))
    generator = Generator.from_pretrained(cosign_settings).to(get_default_device())
    baseline = GenerateBaseline(t5_directory, context)
    # The baseline does not mask known answers. Zero-shot queries have none, so ours does not either.
    inputs = GeneratorInputs(replace(examples, is_zero_shot=np.ones(len(examples), bool)), finder(examples))

    generator.search_answers(context, inputs[np.arange(1)])  # warm-up
    seconds = {"ours": 0.0, "generate": 0.0}
    matches = []
    for rows in np.array_split(np.arange(len(inputs)), rounds):
        start_time = time.perf_counter()
        entities, _ = generator.search_answers(context, inputs[rows])
        baseline_start_time = time.perf_counter()
        baseline_entities, _ = baseline.search_answers(context.build_encoder_inputs(inputs[rows]), cosign_settings.beam)
        seconds["ours"] += baseline_start_time - start_time
        seconds["generate"] += time.perf_counter() - baseline_start_time
        matches.append(entities == baseline_entities)
    return {
        "ratio": round(seconds["generate"] / seconds["ours"], 1),
        "same_entity_at_same_rank": round(float(np.concatenate(matches).mean()), 4),
        "queries_per_second": {name: round(len(inputs) / elapsed, 2) for name, elapsed in seconds.items()},
    }
