"""The untrained variant of COSIGN: instead of the generator, an LLM scores the end of each selected path."""

import json
from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax

from kgc_ray.errors import LlmError, SettingsError
from kgc_ray.llm.online_client import OnlineLlmClient
from kgc_ray.models.cosign.generator import GeneratorContext, GeneratorInputs
from kgc_ray.models.cosign.prompts import RerankingPrompts
from kgc_ray.progress import log

_OTHER_ENTITIES_LOGIT = 3.0  # one logit for all entities that no path reaches, on the LLM's scale of 0 to 9
_MAX_TIE_BREAK = 0.01  # subtracted from the last path's score, and proportionally less from earlier ones


@dataclass(frozen=True)
class LlmReranker:
    """Treats the LLM's scores as logits. A model that is loaded from disk has no `client` until one is set."""

    client: OnlineLlmClient | None = None

    def search_answers(self, context: GeneratorContext, inputs: GeneratorInputs) -> tuple[np.ndarray, np.ndarray]:
        """Return the selected paths' ends and their log-probabilities, each [queries, paths]. Ties keep path order.

        Raises `LlmError` if more than half of the requests fail.
        """
        if self.client is None:
            raise SettingsError("This model has answerer=llm, so it needs an LLM to score its candidates. Give --llm.")
        input_builder = context.input_builder
        paths = input_builder.select_paths(inputs.paths)
        scores = np.zeros(paths.ends.shape)
        path_counts = paths.has_path.sum(axis=1)
        failure_count = 0
        last_error = None
        for path_count in np.unique(path_counts[path_counts > 0]):  # each count has its own response schema
            rows = np.flatnonzero(path_counts == path_count)
            passages = [
                input_builder.decode_tokens(inputs.passages[row]) if inputs.passages else "" for row in rows.tolist()
            ]
            queries = inputs.examples.queries[rows]
            prompts = RerankingPrompts(input_builder.graph, queries, paths[rows, :path_count], passages)
            responses, error = self.client(prompts)
            scores[rows, :path_count] = [
                json.loads(response)["scores"] if response else [0] * path_count for response in responses
            ]
            failure_count += responses.count(None)
            last_error = error or last_error
        request_count = np.count_nonzero(path_counts)
        if failure_count > request_count / 2:
            success_count = request_count - failure_count
            raise LlmError(f"The LLM scored only {success_count} of {request_count} queries: {last_error}")
        if failure_count:
            log.warning(f"{failure_count} queries keep the order of their paths: {last_error}")
        logits = np.where(paths.has_path, scores - _MAX_TIE_BREAK * np.linspace(0, 1, scores.shape[1]), -np.inf)
        logits = np.pad(logits, ((0, 0), (0, 1)), constant_values=_OTHER_ENTITIES_LOGIT)
        return paths.ends, log_softmax(logits, axis=1)[:, :-1].astype(np.float32)
