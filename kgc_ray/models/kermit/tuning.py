"""What `kgc tune` searches for KERMIT, and how it shortens a trial."""

import math
from typing import Any

from kgc_ray.graph.graph import Graph
from kgc_ray.models.context import BaseRecipe, Overrides
from kgc_ray.models.kermit.settings import KermitSettings

SEARCH_SPACE: dict[str, Any] = {
    "kermit.training.learning_rate": {"low": 1e-5, "high": 2e-3, "log": True},
    "kermit.temperature": {"low": 0.02, "high": 0.15, "log": True},
    "kermit.margin": {"low": 0.0, "high": 0.05},
    "kermit.answers_per_query": [1, 4, 8, 16],
    "kermit.neighbours": [0, 3, 8],
}


def scale_training(recipe: BaseRecipe, graph: Graph, fraction: float) -> Overrides:
    """Return the settings that limit KERMIT to `fraction` of its steps on `graph`, and of its time budget."""
    training = recipe.get_group(KermitSettings).training
    step_count = training.epochs * math.ceil(2 * len(graph.facts) / training.batch_size)
    return {
        "kermit.training.max_steps": math.ceil(fraction * min(step_count, training.max_steps or step_count)),
        "kermit.training.time_budget": training.time_budget and fraction * training.time_budget,
    }
