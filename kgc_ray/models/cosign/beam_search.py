"""Batched beam search over the label trie."""

import numpy as np
import torch

from kgc_ray.models.cosign.contexts import PADDING_INDEX
from kgc_ray.models.cosign.decoding import MASKED_LOG_PROB, OFF_TRIE, ConstrainedDecoding
from kgc_ray.models.cosign.t5 import Decoder
from kgc_ray.models.cosign.trie import ROOT


@torch.no_grad()
def run_beam_search(decoder: Decoder, decoding: ConstrainedDecoding, beam_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return entity indices and their log-probabilities, each [queries, beam_size], best first.

    Where fewer than `beam_size` beams finish on an entity, the rest is `PADDING_INDEX` and -inf.
    """
    trie = decoding.trie
    query_count = decoder.query_count
    device = decoder.t5.device
    # The live beams of all queries, sorted by query. Each query starts with one.
    query_rows = torch.arange(query_count, device=device)
    nodes = torch.full_like(query_rows, ROOT)
    tokens = trie.tokens[nodes]
    beam_scores = torch.zeros(query_count, device=device)
    prefix_mask = decoder.start_mask
    # The best finished beams, [queries, beam_size].
    finished_nodes = query_rows.new_full((query_count, beam_size), OFF_TRIE)
    finished_scores = beam_scores.new_full((query_count, beam_size), -torch.inf)
    for _ in range(trie.node_paths.lengths.max()):
        beam_counts = query_rows.bincount(minlength=query_count).cpu().numpy()
        hidden_states, prefix_mask = decoder.decode_step(tokens, beam_counts, prefix_mask)
        expansions = decoding.expand_beams(hidden_states, query_rows, nodes)
        top_scores, top_indices = _select_top_k_by_row(
            beam_scores[expansions.beams] + expansions.log_probs,
            query_rows[expansions.beams],
            query_count,
            2 * beam_size,  # so that `beam_size` can continue even if as many finish
        )
        is_finished = decoding.is_finished(expansions)[top_indices]
        # As in transformers, a beam may finish only if it is among the best `beam_size` at that step.
        new_scores = top_scores[:, :beam_size].where(is_finished[:, :beam_size], -torch.inf)
        new_nodes = expansions.nodes[top_indices[:, :beam_size]]
        finished_scores, order = torch.cat([finished_scores, new_scores], dim=1).topk(beam_size)
        finished_nodes = torch.cat([finished_nodes, new_nodes], dim=1).gather(1, order)
        # Scores never increase, so a beam below the worst finished one is pruned.
        is_live = ~is_finished & ((~is_finished).cumsum(dim=1) <= beam_size) & (top_scores > finished_scores[:, -1:])
        if not is_live.any():
            break
        live_indices = top_indices[is_live]
        beam_scores = top_scores[is_live]
        tokens = expansions.tokens[live_indices]
        nodes = expansions.nodes[live_indices]
        parent_beams = expansions.beams[live_indices]
        query_rows = query_rows[parent_beams]
        prefix_mask = prefix_mask[parent_beams]
    is_entity = (finished_nodes != OFF_TRIE) & finished_scores.isfinite()
    log_probs, order = finished_scores.where(is_entity, -torch.inf).sort(dim=1, descending=True, stable=True)
    entities = trie.leaves[trie.leaf_starts[finished_nodes]].where(is_entity, PADDING_INDEX).gather(1, order)
    return entities.cpu().numpy(), log_probs.cpu().numpy()


def _select_top_k_by_row(
    scores: torch.Tensor, rows: torch.Tensor, row_count: int, k: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each row's best scores and their indices in `scores`, both [row_count, at most k].

    `rows` is the ascending row of each score. Masked scores and padding are -inf, with an arbitrary valid index.
    """
    row_sizes = rows.bincount(minlength=row_count)
    row_starts = row_sizes.cumsum(0) - row_sizes
    padded_scores = scores.new_full((row_count, int(row_sizes.max())), -torch.inf)
    columns = torch.arange(len(rows), device=rows.device) - row_starts[rows]
    padded_scores[rows, columns] = scores.where(scores > MASKED_LOG_PROB / 2, -torch.inf)
    top_scores, top_columns = padded_scores.topk(min(k, padded_scores.shape[1]))
    return top_scores, (row_starts[:, None] + top_columns).clamp_max(len(scores) - 1)
