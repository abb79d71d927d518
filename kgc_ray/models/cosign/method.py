"""COSIGN as a `Method`: a T5 generator that reads the paths around a query."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kgc_ray.errors import SettingsError
from kgc_ray.graph.graph import Graph
from kgc_ray.llm.online_client import OnlineLlmClient
from kgc_ray.llm.settings import LlmConfig
from kgc_ray.models.base import Method
from kgc_ray.models.context import BaseRecipe, Overrides, TrainingContext
from kgc_ray.models.cosign import tuning
from kgc_ray.models.cosign.settings import CosignSettings

if TYPE_CHECKING:
    from kgc_ray.models.cosign.scorer import CosignScorer

_ORGANIZE = "cosign.organize"


class CosignMethod(Method["CosignScorer"]):
    """The registry entry of `--method cosign`."""

    description = "Settings of COSIGN and of `kgc collect`."
    settings_key = "cosign"
    settings_class = CosignSettings
    gpu_recipe = "cosign-gpu"
    model_path_settings = ("cosign.t5",)
    tuning_validation_facts = 200  # each query takes a beam search

    def get_scorer_class(self) -> type["CosignScorer"]:
        from kgc_ray.models.cosign.scorer import CosignScorer

        return CosignScorer

    def train(self, context: TrainingContext) -> None:
        from kgc_ray.models.cosign.training import train_cosign

        train_cosign(context)

    def resolve_settings(self, recipe: BaseRecipe, *, has_llm: bool, max_calls: int | None) -> Overrides:
        """Resolve `organize=auto`, and check that the LLM options and the T5 model fit the settings."""
        from kgc_ray.models.cosign.t5 import load_t5_config
        from kgc_ray.nn.pretrained import fetch_pretrained

        settings = recipe.get_group(CosignSettings)
        has_paths = settings.context != "none"
        organize = (has_llm and has_paths) if settings.organize == "auto" else settings.organize
        needs_llm = organize or settings.answerer == "llm"
        if needs_llm and not has_paths:
            raise SettingsError("With context=none there are no paths for an LLM to organize or score.")
        if needs_llm and not has_llm:
            raise SettingsError("The settings organize=true and answerer=llm need an LLM. Give --llm.")
        if has_llm and not needs_llm:
            raise SettingsError("With no organizer and answerer=t5, COSIGN has no use for --llm. Leave it out.")
        if settings.answerer == "llm" and max_calls is not None:
            raise SettingsError(
                "--max-calls cannot limit answerer=llm. Set test_facts and calibration_queries instead."
            )
        load_t5_config(fetch_pretrained(settings.t5))  # raises unless it is a T5
        return {_ORGANIZE: organize}

    def list_stale_settings(self, inherited: Overrides, *, has_llm: bool) -> list[str]:
        """A run without an LLM stores `organize=auto` as false, which must not disable a later run's organizer."""
        return [_ORGANIZE] if has_llm and not inherited[_ORGANIZE] else []

    def get_search_space(self, graph: Graph) -> dict[str, Any]:
        return tuning.SEARCH_SPACE

    def scale_training(self, recipe: BaseRecipe, graph: Graph, fraction: float, *, has_gpu: bool) -> Overrides:
        return tuning.scale_training(recipe, fraction, has_gpu=has_gpu)

    def list_pretrained_models(self, recipe: BaseRecipe) -> list[str]:
        return [recipe.get_group(CosignSettings).t5]

    def uses_gpu(self, training_record: dict[str, Any]) -> bool:
        return True

    def accepts_llm(self, scorer: "CosignScorer") -> bool:
        return scorer.settings.answerer == "llm"

    def attach_llm(self, scorer: "CosignScorer", graph: Graph, llm: LlmConfig, recipe: BaseRecipe) -> "CosignScorer":
        from kgc_ray.models.cosign.llm_reranker import LlmReranker

        return replace(scorer, answerer=LlmReranker(OnlineLlmClient(llm)))
