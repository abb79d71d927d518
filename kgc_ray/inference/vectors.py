"""Selection of a model's entity embeddings."""

import numpy as np

from kgc_ray.errors import SettingsError
from kgc_ray.scorer import Scorer


def select_entity_embeddings(scorer: Scorer, method: str, signal: str | None) -> np.ndarray:
    """Return the embeddings [entities, dim] of `signal`, or by default of the first component that has any.

    The components are `scorer` itself, under the name of its `method`, followed by its signals.
    """
    components = {method: scorer, **scorer.signals}
    available = [name for name, component in components.items() if component.has_entity_embeddings]
    if not available:
        raise SettingsError(f"This {method} model has no entity embeddings.")
    if signal and signal not in available:
        raise SettingsError(f"signal={signal!r} has no entity embeddings; available: {', '.join(available)}.")
    return components[signal or available[0]].get_entity_embeddings()
