"""The feature layout: which named array of which signal each column of a trained model holds."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel, ConfigDict

from kgc_ray.errors import ModelError
from kgc_ray.signals.base import Arrays

SHORTLIST_GROUP = "shortlist"  # the group of the features that belong to no signal


class FeatureNames(BaseModel):
    """The names of the arrays that a model uses from one signal, in column order."""

    model_config = ConfigDict(frozen=True)

    dense_scores: tuple[str, ...]
    features: tuple[str, ...]


# By group, in column order: `SHORTLIST_GROUP` and then each signal. A group's columns are its dense scores, then their
# differences from the shortlist's maximum, then its features.
FeatureLayout = dict[str, FeatureNames]


def list_column_groups(layout: FeatureLayout) -> list[str]:
    """Return the group of each input column of the combiner."""
    return [group for group, names in layout.items() for _ in range(2 * len(names.dense_scores) + len(names.features))]


def list_dense_score_groups(layout: FeatureLayout) -> list[str]:
    """Return the signal name of each column of the first-stage weights."""
    return [group for group, names in layout.items() for _ in names.dense_scores]


def select_arrays(group: str, role: str, arrays: Arrays, names: Sequence[str]) -> list[np.ndarray]:
    """Return `arrays[name]` for each of `names`. `group` and `role` appear in the error for a missing one."""
    try:
        return [arrays[name] for name in names]
    except KeyError as error:
        raise ModelError(
            f"The model uses the {role} {error.args[0]!r} of the signal {group!r}, which now returns only: "
            f"{', '.join(arrays) or 'none'}. A signal must return the same names for every batch. Install the version "
            "of the signal that the model was trained with, or train the model again."
        ) from None
