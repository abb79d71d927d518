"""Opening a model directory as a `Ranker`, optionally with an LLM for prediction time."""

from dataclasses import replace

from kgc_ray.errors import SettingsError
from kgc_ray.inference.model_directory import Model, read_model
from kgc_ray.inference.ranker import Ranker
from kgc_ray.inference.review import ReviewStore
from kgc_ray.isolation import isolate_from_caller, preserve_random_state
from kgc_ray.llm.settings import LlmConfig
from kgc_ray.pipeline.recipe import Recipe
from kgc_ray.storage import Directory, PathLike


@isolate_from_caller()
@preserve_random_state()
def load_model(
    path: PathLike | Directory, *, llm: str | None = None, llm_url: str | None = None, llm_text: bool = True
) -> Ranker:
    """Open a model directory.

    Args:
        path: The directory that `train` or `update` wrote.
        llm: The LLM that generates text for queries that have none stored. A COSIGN model without a generator
            needs it to score its candidates.
        llm_url: The URL of the server for `llm`.
        llm_text: If false, no query uses LLM text.

    Returns:
        The model's `Ranker`, whose probabilities obey the decisions that were made in review.
    """
    directory = Directory(path)
    ranker = Ranker(attach_llm(read_model(directory), llm, llm_url, llm_text=llm_text))
    ranker.apply_decisions(ReviewStore(directory).decisions)
    return ranker


def accepts_llm(model: Model) -> bool:
    """Return whether `model` can query an LLM at prediction time."""
    return model.manifest.get_method().accepts_llm(model.scorer)


def attach_llm(model: Model, llm: str | None, llm_url: str | None, *, llm_text: bool = True) -> Model:
    """Return `model` with the LLM options of `load_model` applied to its scorer."""
    method = model.manifest.get_method()
    scorer = model.scorer
    if llm:
        if not method.accepts_llm(scorer):
            raise SettingsError("This model reads no LLM text, so it has no use for --llm. Leave it out.")
        recipe = Recipe.parse(model.manifest.settings)
        scorer = method.attach_llm(scorer, model.graph.train, LlmConfig.parse(llm, llm_url, recipe.llm), recipe)
    if not llm_text:
        scorer = method.disable_llm_text(scorer) or scorer
    return replace(model, scorer=scorer)
