"""`kgc fetch`: downloading the pretrained models of a run, for a machine that will be offline."""

from kgc_ray.graph.graph import SplitGraph
from kgc_ray.llm.settings import LlmConfig
from kgc_ray.models.context import Overrides
from kgc_ray.models.registry import get_method
from kgc_ray.nn.language import is_english
from kgc_ray.nn.pretrained import fetch_pretrained
from kgc_ray.pipeline.recipe import resolve_recipe
from kgc_ray.runner import LocalRunner


def fetch_models(graph: SplitGraph, overrides: Overrides, llm: str | None) -> dict[str, str]:
    """Download the models that training on `graph` with `overrides` and `llm` loads. Returns their paths by name."""
    english = is_english(graph.drop_test_split().entities)
    recipe = resolve_recipe(overrides, gpu=LocalRunner().has_gpu, english=english)
    method = get_method(recipe.method)
    names = method.list_pretrained_models(recipe)
    # A GPU recipe names only the English model, so add the GPU defaults for this graph's language.
    if names[:1] == method.list_pretrained_models(resolve_recipe({}, gpu=True))[:1]:
        names += method.list_pretrained_models(resolve_recipe({}, gpu=True, english=english))
    if llm:
        llm_config = LlmConfig.parse(llm, None, recipe.llm)
        if not llm_config.is_server:
            names.append(llm_config.model)
    return {name: str(fetch_pretrained(name)) for name in dict.fromkeys(names)}
