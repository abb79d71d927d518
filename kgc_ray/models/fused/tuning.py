"""What `kgc tune` searches for the fused ranker, and how it shortens a trial."""

import math
from typing import Any

from kgc_ray.graph.graph import Graph
from kgc_ray.models.context import BaseRecipe, Overrides
from kgc_ray.models.fused.settings import FusionSettings
from kgc_ray.models.kermit import tuning as kermit_tuning


def get_search_space(graph: Graph) -> dict[str, Any]:
    """Return the default search space for `graph`. It omits `effort` and `folds`, which only trade time for MRR."""
    space: dict[str, Any] = {
        "fusion.structure.embedding_width": [64, 128, 256, 384, 512],
        "fusion.structure.embedding_penalty": {"low": 0.005, "high": 0.3, "log": True},
        "fusion.structure.relation_loss": {"low": 0.0, "high": 2.0},
        "fusion.structure.longest_path": [2, 3, 4],
        "fusion.shortlist": [100, 200, 400],
    }
    if graph.is_temporal:
        space["fusion.structure.temporal_penalty"] = {"low": 0.0005, "high": 0.05, "log": True}
    return space


def scale_training(recipe: BaseRecipe, graph: Graph, fraction: float) -> Overrides:
    """Return the settings that cut the signals' and the combiner's training to `fraction`."""
    settings = recipe.get_group(FusionSettings)
    overrides = kermit_tuning.scale_training(recipe, graph, fraction)
    overrides["fusion.train_kermit"] = settings.train_kermit  # KERMIT's overrides would otherwise enable it
    overrides["time_budget"] = recipe.time_budget and fraction * recipe.time_budget
    if settings.effort or not recipe.time_budget:
        overrides["fusion.effort"] = fraction * (settings.effort or 1.0)
    if epochs := settings.structure.embedding_epochs:
        overrides["fusion.structure.embedding_epochs"] = math.ceil(fraction * epochs)
    return overrides
