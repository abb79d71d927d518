"""The log-probabilities of each beam's next tokens, under constrained, guided and free decoding."""

from typing import NamedTuple

import numpy as np
import torch

from kgc_ray.graph.ragged import Ragged
from kgc_ray.models.cosign.t5 import T5, Decoder
from kgc_ray.models.cosign.trie import LabelTrie

MASKED_LOG_PROB = -1e4  # of a token that leads to no allowed entity; finite, so that gradients are too
OFF_TRIE = -1  # the node of a beam that is not a prefix of any label
_MIN_ODDS = 1e-12  # lower bound of a subtree's odds, to keep their log finite


class BeamExpansions(NamedTuple):
    """One-token continuations of the live beams. Each tensor is [expansions]."""

    beams: torch.Tensor  # the beam that is continued, ascending
    tokens: torch.Tensor
    nodes: torch.Tensor  # the trie node that is reached
    log_probs: torch.Tensor


class TrieBranches(NamedTuple):
    """All children of the beams' trie nodes. Each tensor is [branches]."""

    beams: torch.Tensor
    children: torch.Tensor
    tokens: torch.Tensor  # stays on the device of the trie that was traversed

    @classmethod
    def from_nodes(cls, trie: LabelTrie, nodes: torch.Tensor) -> "TrieBranches":
        """Return the branches of `nodes` [beams], on the device of `trie`."""
        beams, children = trie.list_children(nodes)
        return cls(beams, children, trie.tokens[children])


class ConstrainedDecoding:
    """T5's full-vocabulary log-probabilities, for only the tokens that lead to an allowed entity.

    `trie` is on the CPU, and `is_allowed` is bool [queries, entities].
    """

    def __init__(self, t5: T5, trie: LabelTrie, is_allowed: torch.Tensor) -> None:
        self.t5 = t5
        self.trie = trie.on_device
        self._host_trie = trie
        self._allowed_prefix_sums = self.trie.compute_prefix_sums(is_allowed)

    def expand_beams(
        self, hidden_states: torch.Tensor, query_rows: torch.Tensor, nodes: torch.Tensor
    ) -> BeamExpansions:
        """Return the continuations of beams with `hidden_states` [beams, d_model], `query_rows` and `nodes` [beams]."""
        return self._score_branches(hidden_states, query_rows, TrieBranches.from_nodes(self.trie, nodes))

    def is_finished(self, expansions: BeamExpansions) -> torch.Tensor:
        """Return bool [expansions]: whether each one completes a label."""
        return self.trie.child_offsets[expansions.nodes] == self.trie.child_offsets[expansions.nodes + 1]

    def get_node_paths(self, entities: np.ndarray) -> Ragged:
        """Return the trie nodes that a beam passes, after the root, until it finishes on each of `entities`."""
        return self.trie.node_paths.take(entities)

    def score_candidates(self, decoder: Decoder, candidates: np.ndarray) -> torch.Tensor:
        """Return the log-probabilities [queries, k] of the entities `candidates` [queries, k], by teacher forcing.

        The trie is traversed on the host: on the device, each data-dependent size would force a synchronization.
        """
        trie = self._host_trie
        paths = self.get_node_paths(candidates.ravel())
        input_nodes = trie.parents[paths.values]
        hidden_states = decoder.decode_teacher_forced(Ragged(trie.tokens[input_nodes].numpy(), paths.lengths))
        candidate_indices = self.t5.to_index_tensor(paths.row_indices)
        branches = TrieBranches.from_nodes(trie, input_nodes)
        expansions = self._score_branches(hidden_states, candidate_indices // candidates.shape[1], branches)
        target_indices = np.flatnonzero(branches.children.numpy() == paths.values[branches.beams.numpy()])
        token_log_probs = expansions.log_probs[self.t5.to_index_tensor(target_indices)]
        log_probs = token_log_probs.new_zeros(candidates.size).index_add(0, candidate_indices, token_log_probs)
        return log_probs.view(candidates.shape)

    def _score_branches(
        self, hidden_states: torch.Tensor, query_rows: torch.Tensor, branches: TrieBranches
    ) -> BeamExpansions:
        """`branches` may be on the host or on the model's device."""
        beams = self._to_device(branches.beams)
        children = self._to_device(branches.children)
        is_allowed = self.trie.sum_subtrees(self._allowed_prefix_sums, query_rows[beams], children) > 0
        branches = branches._replace(beams=beams, children=children)
        log_probs = self._compute_log_probs(hidden_states, query_rows, branches, is_allowed)
        return BeamExpansions(beams, self.trie.tokens[children], children, log_probs.where(is_allowed, MASKED_LOG_PROB))

    def _compute_log_probs(
        self, hidden_states: torch.Tensor, query_rows: torch.Tensor, branches: TrieBranches, is_allowed: torch.Tensor
    ) -> torch.Tensor:
        """Return [branches]. The caller masks those that are not `is_allowed`."""
        logits = self.t5.compute_logits(hidden_states)
        return logits[branches.beams, self.trie.tokens[branches.children]] - logits.logsumexp(dim=1)[branches.beams]

    def _to_device(self, indices: torch.Tensor) -> torch.Tensor:
        return indices if indices.device == self.t5.device else self.t5.to_index_tensor(indices.numpy())


class GuidedDecoding(ConstrainedDecoding):
    """A softmax over a node's allowed children, of `logit_scale` × T5's logit + the log of the child's total `odds`.

    `odds` is [queries, entities], and a child's total is over the entities below it. An only child has probability 1,
    so a beam finishes as soon as its prefix identifies one entity.
    """

    def __init__(
        self, t5: T5, trie: LabelTrie, is_allowed: torch.Tensor, odds: torch.Tensor, logit_scale: torch.Tensor
    ) -> None:
        super().__init__(t5, trie, is_allowed)
        self._odds_prefix_sums = self.trie.compute_prefix_sums(odds.double() * is_allowed)
        self._logit_scale = logit_scale

    def is_finished(self, expansions: BeamExpansions) -> torch.Tensor:
        """Return bool [expansions]: whether each one has a single entity below it."""
        return self.trie.leaf_ends[expansions.nodes] - self.trie.leaf_starts[expansions.nodes] == 1

    def get_node_paths(self, entities: np.ndarray) -> Ragged:
        """Return the trie nodes of each entity's shortest unique prefix."""
        return super().get_node_paths(entities).truncate(self.trie.unique_prefix_lengths[entities])

    def _compute_log_probs(
        self, hidden_states: torch.Tensor, query_rows: torch.Tensor, branches: TrieBranches, is_allowed: torch.Tensor
    ) -> torch.Tensor:
        beams = branches.beams
        beam_count = len(hidden_states)
        subtree_odds = self.trie.sum_subtrees(self._odds_prefix_sums, query_rows[beams], branches.children)
        log_odds = subtree_odds.clamp_min(_MIN_ODDS).log().float()
        # The LM head is evaluated only for the tokens that occur, not for the whole vocabulary.
        unique_tokens, token_columns = map(self._to_device, branches.tokens.unique(return_inverse=True))
        t5_logits = self.t5.compute_logits(hidden_states, unique_tokens)[beams, token_columns]
        logits = (self._logit_scale * t5_logits + log_odds).where(is_allowed, MASKED_LOG_PROB)
        # A log-softmax within each beam's branches.
        max_logits = logits.new_zeros(beam_count).scatter_reduce(0, beams, logits.detach(), "amax", include_self=False)
        logits = logits - max_logits[beams]
        return logits - logits.new_zeros(beam_count).index_add(0, beams, logits.exp()).log()[beams]


class FreeDecoding(ConstrainedDecoding):
    """Unconstrained decoding until `end_id`. The trie only identifies the finished beams that spell an entity."""

    def __init__(self, t5: T5, trie: LabelTrie, is_allowed: torch.Tensor, beam_size: int, end_id: int) -> None:
        super().__init__(t5, trie, is_allowed)
        self._tokens_per_beam = beam_size + 1  # one of them may be `end_id`
        self._end_id = end_id
        self._edge_keys = self.trie.parents << 32 | self.trie.tokens  # [nodes], ascending

    def expand_beams(
        self, hidden_states: torch.Tensor, query_rows: torch.Tensor, nodes: torch.Tensor
    ) -> BeamExpansions:
        """Return each beam's most probable tokens. One that leaves the trie has the node `OFF_TRIE`."""
        log_probs, tokens = self.t5.compute_logits(hidden_states).log_softmax(dim=1).topk(self._tokens_per_beam)
        keys = (nodes[:, None] << 32 | tokens).flatten()
        children = torch.searchsorted(self._edge_keys, keys).clamp(1, len(self._edge_keys) - 1)
        children = children.where(self._edge_keys[children] == keys, OFF_TRIE)
        beams = torch.arange(len(nodes), device=nodes.device).repeat_interleave(self._tokens_per_beam)
        return BeamExpansions(beams, tokens.flatten(), children, log_probs.flatten())

    def is_finished(self, expansions: BeamExpansions) -> torch.Tensor:
        """Return bool [expansions]: whether each one's token is `end_id`."""
        return expansions.tokens == self._end_id
