"""Predicted texts that an LLM generates at inference time, for queries that have none stored."""

from kgc_ray.graph.facts import Queries
from kgc_ray.graph.graph import Graph
from kgc_ray.llm.online_client import OnlineLlmClient
from kgc_ray.llm.settings import LlmConfig
from kgc_ray.models.kermit.prompts import AnswerDescription, FewShotExamples, PredictionPrompts
from kgc_ray.models.kermit.settings import EnrichmentSettings
from kgc_ray.progress import log


class OnDemandTextGenerator:
    """Prompts `llm` with few-shot examples from `graph` and a phrase for each directed relation."""

    def __init__(self, llm: LlmConfig, settings: EnrichmentSettings, graph: Graph, phrases: list[str]) -> None:
        self._client = OnlineLlmClient(llm)
        self._settings = settings
        self._phrases = phrases
        self._examples = FewShotExamples(graph, settings.examples)

    def __call__(self, queries: Queries) -> list[str]:
        """Return each query's predicted text, or "" where the request fails, so that it is scored without one."""
        responses, error = self._client(PredictionPrompts(self._examples, self._phrases, queries, self._settings))
        if None in responses:
            log.warning(f"{responses.count(None)} queries are scored without LLM text: {error}")
        return [AnswerDescription.model_validate_json(response).to_text() if response else "" for response in responses]
