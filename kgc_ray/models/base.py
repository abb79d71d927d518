"""`Method`: everything that the rest of the package knows about one way to train a model."""

import inspect
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from kgc_ray.errors import SettingsError
from kgc_ray.models.context import BaseRecipe, Overrides, TrainingContext
from kgc_ray.settings import Settings

if TYPE_CHECKING:
    from kgc_ray.graph.facts import Facts
    from kgc_ray.graph.graph import Graph
    from kgc_ray.llm.settings import LlmConfig
    from kgc_ray.models.kermit.enrichment import Enrichment
    from kgc_ray.scorer import Scorer


class Method[S: "Scorer"](ABC):
    """A method whose trained model is a scorer of type `S`.

    A subclass sets `description`, `settings_key` and `settings_class`, implements `get_scorer_class` and `train`, and
    is listed in `kgc_ray.models.registry`. Every other member has a default. Reading any recipe imports the modules of
    all subclasses, so they import torch and their scorers inside the functions that need them.
    """

    description: ClassVar[str]  # of its group of settings, for the settings reference
    settings_key: ClassVar[str]  # the name of that group in a recipe
    settings_class: ClassVar[type[Settings]]  # every field needs a default
    borrowed_settings_keys: ClassVar[tuple[str, ...]] = ()  # other methods' groups that it also reads
    gpu_recipe: ClassVar[str | None] = None  # the bundled recipe that holds its defaults on a GPU
    has_multilingual_defaults: ClassVar[bool] = False  # whether to detect the graph's language for `derive_defaults`
    model_path_settings: ClassVar[tuple[str, ...]] = ()  # dotted names whose values may be local model directories
    resume_safe_settings: ClassVar[tuple[str, ...]] = ()  # dotted names that may change when a run resumes
    uses_enrichment: ClassVar[bool] = False  # whether `--llm` runs `kgc enrich` first, and `--enrichment` is accepted
    trial_settings: ClassVar[Overrides] = {}  # for `kgc tune`: they skip work that cannot change the validation MRR
    tuning_validation_facts: ClassVar[int] = 5_000  # bounds the validation facts that rank one trial of `kgc tune`

    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def get_scorer_class(self) -> type[S]:
        """Return the class whose `load` reads the method's subdirectory of a model directory."""

    @abstractmethod
    def train(self, context: TrainingContext) -> None:
        """Train a scorer on `context.graph`, and pass it to `context.finalizer.finalize_model` in one process."""

    # Settings

    def list_recipe_files(self) -> list[Path]:
        """Return the bundled recipes: the YAML files in the `recipes` directory beside the subclass's module."""
        return sorted(Path(inspect.getfile(type(self))).parent.glob("recipes/*.yaml"))

    def derive_defaults(self, overrides: Overrides, *, has_gpu: bool, is_english: bool) -> Overrides:
        """Return the defaults in its own group that depend on the user's `overrides`, the hardware or the language."""
        return {}

    def check_settings(self, recipe: BaseRecipe) -> None:  # noqa: B027
        """Raise `SettingsError` if `recipe` is invalid. Called before the graph is loaded."""

    def check_without_llm_text(self, recipe: BaseRecipe) -> None:  # noqa: B027
        """Raise `SettingsError` if `recipe` needs LLM text. Called if `uses_enrichment` is set and there is none."""

    def resolve_settings(self, recipe: BaseRecipe, *, has_llm: bool, max_calls: int | None) -> Overrides:
        """Return the settings that depend on `--llm`, or raise a `KgcError` if training with `recipe` would fail.

        Called before any file is written, with the hardware's defaults applied. `has_llm` is whether `context.llm`
        will be set.
        """
        if has_llm:
            raise SettingsError(f"--method {self.name} has no use for --llm. Leave it out.")
        return {}

    def list_stale_settings(self, inherited: Overrides, *, has_llm: bool) -> list[str]:
        """Return the dotted names to reset to their defaults when a run inherits the settings of a stored model."""
        return []

    def list_pretrained_models(self, recipe: BaseRecipe) -> list[str]:
        """Return the Hugging Face models that training with `recipe` may load, with the main one first."""
        return []

    def get_search_space(self, graph: "Graph") -> dict[str, Any]:
        """Return the default space of `kgc tune`, as the content of a `--space` file, for the training `graph`."""
        return {}

    def scale_training(self, recipe: BaseRecipe, graph: "Graph", fraction: float, *, has_gpu: bool) -> Overrides:
        """Return the settings that cut the training of `recipe` to about `fraction`, for early stopping in tuning."""
        return {}

    def requests_refit(self, recipe: BaseRecipe) -> bool:
        """Return whether `recipe` asks for a second, unevaluated fit on all facts, from `context.refit_graph`."""
        return False

    # Trained models

    def uses_gpu(self, training_record: dict[str, Any]) -> bool:
        """Return whether the model with this manifest `training` scores queries faster on a GPU."""
        return False

    def get_enrichment(self, scorer: S) -> "Enrichment | None":
        """Return the LLM text that is stored in `scorer`, or None if the scorer cannot hold any."""
        return None

    def disable_llm_text(self, scorer: S) -> S | None:
        """Return a copy of `scorer` that ignores LLM text when scoring, or None if it uses none."""
        return None

    def accepts_llm(self, scorer: S) -> bool:
        """Return whether `scorer` can query an LLM at prediction time. If so, `attach_llm` must be implemented."""
        return False

    def attach_llm(self, scorer: S, graph: "Graph", llm: "LlmConfig", recipe: BaseRecipe) -> S:
        """Return a copy of `scorer` that queries `llm`. `graph` and `recipe` are its training facts and settings."""
        raise NotImplementedError

    def ablate_signals(
        self, scorer: S, valid_facts: "Facts", test_facts: "Facts", full_graph: "Graph"
    ) -> dict[str, tuple[float, float]]:
        """Return, by signal name, the MRR on `test_facts` that is lost without the signal, and its standard error.

        `valid_facts` may be used for refitting, and `full_graph` filters the ranks. Empty if there is no ablation.
        """
        return {}
