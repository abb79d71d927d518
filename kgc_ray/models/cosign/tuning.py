"""What `kgc tune` searches for COSIGN, and how it shortens a trial."""

import math
from typing import Any

from kgc_ray.models.context import BaseRecipe, Overrides
from kgc_ray.models.cosign.settings import DEFAULT_CPU_BUDGET_SECONDS, CosignSettings

SEARCH_SPACE: dict[str, Any] = {
    "cosign.generator.learning_rate": {"low": 1e-4, "high": 3e-3, "log": True},
    "cosign.collector.learning_rate": {"low": 1e-4, "high": 3e-3, "log": True},
    "cosign.collector.sharpness": [0, 5, 15, 25],
    "cosign.paths.hops": [2, 3, 4],
    "cosign.kept_paths": [2, 4, 8],
}


def scale_training(recipe: BaseRecipe, fraction: float, *, has_gpu: bool) -> Overrides:
    """Return the settings that cut the time budget, and each T5's epochs or else its examples, to `fraction`."""
    settings = recipe.get_group(CosignSettings)
    budget = recipe.time_budget or (None if has_gpu else DEFAULT_CPU_BUDGET_SECONDS)
    overrides: Overrides = {"time_budget": budget and fraction * budget}
    for name in ("collector", "organizer", "generator"):
        module = getattr(settings, name)
        if isinstance(module.examples, int) and fraction * module.epochs < 1:
            overrides[f"cosign.{name}.examples"] = math.ceil(fraction * module.epochs * module.examples)
        overrides[f"cosign.{name}.epochs"] = math.ceil(fraction * module.epochs)
    return overrides
