"""The fused ranker as a `Method`: a learned combination of signals, two of which wrap KERMIT and COSIGN."""

from typing import TYPE_CHECKING, Any, ClassVar

from kgc_ray.graph.facts import Facts
from kgc_ray.graph.graph import Graph
from kgc_ray.llm.settings import LlmConfig
from kgc_ray.models.base import Method
from kgc_ray.models.context import BaseRecipe, Overrides, TrainingContext
from kgc_ray.models.fused import tuning
from kgc_ray.models.fused.settings import FusionSettings
from kgc_ray.models.kermit.enrichment import Enrichment
from kgc_ray.models.kermit.method import MULTILINGUAL_ENCODER, KermitMethod, check_layout_without_llm_text

if TYPE_CHECKING:
    from kgc_ray.models.fused.scorer import FusedScorer

_KERMIT = KermitMethod("kermit")  # the LLM hooks delegate to it; its name is also the key of the shared model


class FusedMethod(Method["FusedScorer"]):
    """The registry entry of `--method fused`."""

    description = "Settings of the fused ranker."
    settings_key = "fusion"
    settings_class = FusionSettings
    borrowed_settings_keys = (KermitMethod.settings_key,)
    has_multilingual_defaults = True
    uses_enrichment = True
    trial_settings: ClassVar[Overrides] = {"fusion.refit": False}

    def get_scorer_class(self) -> type["FusedScorer"]:
        from kgc_ray.models.fused.scorer import FusedScorer

        return FusedScorer

    def train(self, context: TrainingContext) -> None:
        from kgc_ray.models.fused.training import train_fused

        train_fused(context)

    def derive_defaults(self, overrides: Overrides, *, has_gpu: bool, is_english: bool) -> Overrides:
        defaults: Overrides = {}
        if "kermit.encoder" in overrides:
            defaults["fusion.text_encoder"] = overrides["kermit.encoder"]
        elif not is_english:
            defaults["fusion.text_encoder"] = MULTILINGUAL_ENCODER
        if any(name.startswith("kermit.") and name != "kermit.encoder" for name in overrides):
            defaults["fusion.train_kermit"] = True  # otherwise that override could have no effect
        return defaults

    def check_settings(self, recipe: BaseRecipe) -> None:
        from kgc_ray.models.fused.plan import check_signal_names

        check_signal_names(recipe.get_group(FusionSettings))

    def check_without_llm_text(self, recipe: BaseRecipe) -> None:
        check_layout_without_llm_text(recipe)

    def list_pretrained_models(self, recipe: BaseRecipe) -> list[str]:
        return [*_KERMIT.list_pretrained_models(recipe), recipe.get_group(FusionSettings).text_encoder]

    def get_search_space(self, graph: Graph) -> dict[str, Any]:
        return tuning.get_search_space(graph)

    def scale_training(self, recipe: BaseRecipe, graph: Graph, fraction: float, *, has_gpu: bool) -> Overrides:
        return tuning.scale_training(recipe, graph, fraction)

    def requests_refit(self, recipe: BaseRecipe) -> bool:
        return bool(recipe.get_group(FusionSettings).refit)

    def uses_gpu(self, training_record: dict[str, Any]) -> bool:
        from kgc_ray.models.fused.signals import get_signal_class

        return any(get_signal_class(name).uses_gpu for name in training_record["signals"])

    def get_enrichment(self, scorer: "FusedScorer") -> Enrichment | None:
        kermit = scorer.models.get(_KERMIT.name)
        return _KERMIT.get_enrichment(kermit) if kermit else None

    def disable_llm_text(self, scorer: "FusedScorer") -> "FusedScorer | None":
        if not self.accepts_llm(scorer):
            return None
        return scorer.replace_shared_model(_KERMIT.name, _KERMIT.disable_llm_text(scorer.models[_KERMIT.name]))

    def accepts_llm(self, scorer: "FusedScorer") -> bool:
        return _KERMIT.name in scorer.models and _KERMIT.accepts_llm(scorer.models[_KERMIT.name])

    def attach_llm(self, scorer: "FusedScorer", graph: Graph, llm: LlmConfig, recipe: BaseRecipe) -> "FusedScorer":
        kermit = _KERMIT.attach_llm(scorer.models[_KERMIT.name], graph, llm, recipe)
        return scorer.replace_shared_model(_KERMIT.name, kermit)

    def ablate_signals(
        self, scorer: "FusedScorer", valid_facts: Facts, test_facts: Facts, full_graph: Graph
    ) -> dict[str, tuple[float, float]]:
        from kgc_ray.models.fused.ablation import compute_ablation_losses

        return compute_ablation_losses(scorer, valid_facts, test_facts, full_graph)
