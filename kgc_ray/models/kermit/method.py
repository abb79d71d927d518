"""KERMIT as a `Method`: a bi-encoder over the text of entities and relations, optionally enriched by an LLM."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kgc_ray.errors import SettingsError
from kgc_ray.graph.graph import Graph
from kgc_ray.llm.settings import LlmConfig
from kgc_ray.models.base import Method
from kgc_ray.models.context import BaseRecipe, Overrides, TrainingContext
from kgc_ray.models.kermit import tuning
from kgc_ray.models.kermit.enrichment import Enrichment, list_relation_phrases
from kgc_ray.models.kermit.on_demand import OnDemandTextGenerator
from kgc_ray.models.kermit.settings import EnrichmentSettings, KermitSettings
from kgc_ray.progress import log

if TYPE_CHECKING:
    from kgc_ray.models.kermit.scorer import KermitScorer

MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_MULTILINGUAL_GPU_ENCODER = "google-bert/bert-base-multilingual-cased"
_MAX_EPOCHS_WITH_TIME_BUDGET = 30  # high, so that the budget usually ends training first


class KermitMethod(Method["KermitScorer"]):
    """The registry entry of `--method kermit`."""

    description = "Settings of KERMIT, as a method and as a signal of the fused ranker."
    settings_key = "kermit"
    settings_class = KermitSettings
    gpu_recipe = "kermit-gpu"
    has_multilingual_defaults = True
    model_path_settings = ("kermit.encoder",)
    resume_safe_settings = ("kermit.compile", "kermit.training.activation_gib")  # affect only rounding and dropout
    uses_enrichment = True

    def get_scorer_class(self) -> type["KermitScorer"]:
        from kgc_ray.models.kermit.scorer import KermitScorer

        return KermitScorer

    def train(self, context: TrainingContext) -> None:
        from kgc_ray.models.kermit.training import train_kermit

        train_kermit(context)

    def derive_defaults(self, overrides: Overrides, *, has_gpu: bool, is_english: bool) -> Overrides:
        defaults: Overrides = {}
        if not is_english:
            defaults["kermit.encoder"] = _MULTILINGUAL_GPU_ENCODER if has_gpu else MULTILINGUAL_ENCODER
        if overrides.get("time_budget") is not None:
            defaults["kermit.training.epochs"] = _MAX_EPOCHS_WITH_TIME_BUDGET
            defaults["kermit.training.time_budget"] = overrides["time_budget"]
        return defaults

    def check_without_llm_text(self, recipe: BaseRecipe) -> None:
        check_layout_without_llm_text(recipe)
        log.info("No LLM was given, so KERMIT trains without LLM text. --llm or --enrichment adds it.")

    def get_search_space(self, graph: Graph) -> dict[str, Any]:
        return tuning.SEARCH_SPACE

    def scale_training(self, recipe: BaseRecipe, graph: Graph, fraction: float, *, has_gpu: bool) -> Overrides:
        return tuning.scale_training(recipe, graph, fraction)

    def list_pretrained_models(self, recipe: BaseRecipe) -> list[str]:
        return [recipe.get_group(KermitSettings).encoder]

    def uses_gpu(self, training_record: dict[str, Any]) -> bool:
        return True

    def get_enrichment(self, scorer: "KermitScorer") -> Enrichment:
        return scorer.input_builder.enrichment

    def disable_llm_text(self, scorer: "KermitScorer") -> "KermitScorer | None":
        return replace(scorer, uses_predicted_text=False) if self.accepts_llm(scorer) else None

    def accepts_llm(self, scorer: "KermitScorer") -> bool:
        return len(self.get_enrichment(scorer).predicted_texts) > 0

    def attach_llm(self, scorer: "KermitScorer", graph: Graph, llm: LlmConfig, recipe: BaseRecipe) -> "KermitScorer":
        phrases = list_relation_phrases(graph.relations, self.get_enrichment(scorer).relation_phrases)
        generator = OnDemandTextGenerator(llm, recipe.get_group(EnrichmentSettings), graph, phrases)
        return replace(scorer, generate_texts=generator)


def check_layout_without_llm_text(recipe: BaseRecipe) -> None:
    """Raise `SettingsError` if KERMIT's queries would consist of LLM text alone."""
    if recipe.get_group(KermitSettings).layout == "predicted-only":
        raise SettingsError(
            "Queries with layout=predicted-only need LLM text. Give --llm, or the output of `kgc enrich` as "
            "--enrichment."
        )
