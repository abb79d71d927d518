"""The organizer: a T5, distilled from an LLM, that rewrites a query's paths as one passage."""

import numpy as np
import torch
from torch.nn import functional

from kgc_ray.graph.facts import Queries
from kgc_ray.graph.ragged import Ragged
from kgc_ray.models.cosign.contexts import PADDING_INDEX, PathBatch
from kgc_ray.models.cosign.inputs import T5InputBuilder
from kgc_ray.models.cosign.t5 import Decoder
from kgc_ray.models.cosign.t5_module import T5Module, T5ModuleTask


class Organizer(T5Module):
    """Generates the passages that the generator reads instead of paths."""

    def generate_passages(self, input_builder: T5InputBuilder, queries: Queries, paths: PathBatch) -> Ragged:
        """Return the tokens of each query's passage, by greedy decoding. A query with no path has an empty one."""
        with self.enable_inference(input_builder.settings.organizer):
            return self._decode_passages(input_builder, queries, paths)

    def _decode_passages(self, input_builder: T5InputBuilder, queries: Queries, paths: PathBatch) -> Ragged:
        inputs = _build_organizer_inputs(input_builder, queries, paths)
        max_tokens = input_builder.settings.organizer.passage_tokens
        passages = np.full((len(queries), max_tokens), PADDING_INDEX, np.int32)
        rows_with_paths = np.flatnonzero(paths.has_path[:, 0])
        for batch in self.split_batches(inputs.lengths[rows_with_paths]):
            rows = rows_with_paths[batch]
            decoder = Decoder(self.t5, inputs.take(rows))
            hidden_states = decoder.first_states
            prefix_mask = decoder.start_mask
            is_active = np.ones(len(rows), bool)  # only active rows have a hidden state
            for position in range(max_tokens):
                tokens = self.t5.compute_logits(hidden_states).argmax(dim=1)
                continues = tokens != input_builder.tokenizer.separator_id
                is_active[is_active] = continues.cpu().numpy()
                passages[rows[is_active], position] = tokens[continues].cpu().numpy()
                if not is_active.any() or position == max_tokens - 1:
                    break
                hidden_states, prefix_mask = decoder.decode_step(
                    tokens[continues], is_active.astype(np.int64), prefix_mask[continues]
                )
        is_token = passages != PADDING_INDEX
        return Ragged(passages[is_token], is_token.sum(axis=1))

    def build_task(
        self, input_builder: T5InputBuilder, queries: Queries, paths: PathBatch, texts: list[str], seed: int
    ) -> T5ModuleTask:
        """Return the task of generating the teacher's `texts`, one for each query, without seeing the answers.

        An example's loss is its summed token cross-entropy under teacher forcing, divided by `passage_tokens`.
        """
        settings = input_builder.settings.organizer
        inputs = _build_organizer_inputs(input_builder, queries, paths)
        passages = input_builder.tokenize_texts(texts, settings.passage_tokens)
        t5 = self.t5

        def compute_losses(rows: np.ndarray, epoch: int) -> torch.Tensor:
            decoder = Decoder(t5, inputs.take(rows))
            batch_passages = passages.take(rows)
            eos_tokens = Ragged.from_constant(input_builder.tokenizer.separator_id, np.ones(len(rows), np.int64))
            targets = Ragged.join([batch_passages, eos_tokens])
            # A first target is predicted from the start token's state, and any other from the previous token's.
            state_indices = np.zeros(len(targets.values), np.int64)
            state_indices[targets.positions == 0] = np.arange(len(rows))
            state_indices[targets.positions > 0] = len(rows) + np.arange(len(batch_passages.values))
            hidden_states = torch.cat([decoder.first_states, decoder.decode_teacher_forced(batch_passages)])
            logits = t5.compute_logits(hidden_states[t5.to_index_tensor(state_indices)])
            token_losses = functional.cross_entropy(logits, t5.to_index_tensor(targets.values), reduction="none")
            losses = token_losses.new_zeros(len(rows)).index_add(
                0, t5.to_index_tensor(targets.row_indices), token_losses
            )
            return losses / settings.passage_tokens

        return T5ModuleTask(self, compute_losses, inputs.lengths + passages.lengths, settings, seed)


def _build_organizer_inputs(input_builder: T5InputBuilder, queries: Queries, paths: PathBatch) -> Ragged:
    path_tokens = input_builder.tokenize_paths(queries, paths)
    return input_builder.build_inputs(queries, path_tokens, input_builder.settings.organizer.input_tokens)
