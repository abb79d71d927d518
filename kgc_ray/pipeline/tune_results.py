"""The records of a search: its trials, and the result that `kgc_ray.tune` returns."""

from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, Field
from scipy.special import stdtrit

from kgc_ray.inference.tables import TableView


class Trial(BaseModel):
    """One setting of the searched values, trained with one seed in stages of increasing length."""

    number: int = Field(description="0 is the defaults. A repetition with another seed has its trial's number.")
    seed: int = Field(description="The seed of training.")
    settings: dict[str, Any] = Field(description="The searched settings' values, by dotted name. Empty for trial 0.")
    status: Literal["unfinished", "complete", "stopped", "failed"] = Field(
        default="unfinished", description="`stopped` is by early stopping. An `unfinished` trial resumes."
    )
    fractions: list[float] = Field(description="The fraction of the full training in each stage.")
    mrrs: list[float] = Field(default=[], description="The validation MRR of each finished stage.")
    seconds: float = Field(default=0.0, description="The duration of the finished stages.")
    error: str | None = Field(default=None, description="Why the trial failed.")

    @property
    def validation_mrr(self) -> float | None:
        """The validation MRR after the full training, or None if the trial is not complete."""
        return self.mrrs[-1] if self.status == "complete" else None


class SeedSummary(BaseModel):
    """A value that was measured once for each of several seeds."""

    mean: float = Field(description="The mean over the seeds.")
    interval: tuple[float, float] = Field(description="The 95% Student's t confidence interval of the mean.")
    values: list[float] = Field(description="The value for each seed.")

    @classmethod
    def from_values(cls, values: np.ndarray) -> Self:
        """Summarize two or more `values`."""
        margin = stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / len(values) ** 0.5
        return cls(
            mean=values.mean(), interval=(values.mean() - margin, values.mean() + margin), values=values.tolist()
        )


class SeedComparison(BaseModel):
    """The validation MRR of the top trial's settings and of the defaults, with seeds that the search did not use."""

    trial: int = Field(description="The number of the trial with the highest validation MRR in the search.")
    tuned: SeedSummary = Field(description="The MRR of that trial's settings.")
    defaults: SeedSummary = Field(description="The MRR of trial 0's settings.")
    gain: SeedSummary = Field(description="The difference between the two for each seed.")


class TuningResult(BaseModel, TableView):
    """The outcome of a search. As a table, it has a row for each trial and a column for each searched setting."""

    recipe: str = Field(description="The path of the best recipe, for `kgc train --recipe`.")
    table: str = Field(description="The path of the table of trials.")
    best_trial: int = Field(description="The number of the trial whose settings the recipe has.")
    settings: dict[str, Any] = Field(description="The recipe's settings, by dotted name.")
    validation_mrr: float = Field(description="The validation MRR of that trial.")
    default_validation_mrr: float = Field(description="The validation MRR of trial 0.")
    seeds: SeedComparison | None = Field(description="The repetitions with other seeds, if there are any.")
    trials: list[Trial] = Field(description="All trials in order, followed by the repetitions.")

    def to_arrow(self) -> pa.Table:
        return build_trial_table(self.trials)


def build_trial_table(trials: list[Trial]) -> pa.Table:
    """Return a row for each of `trials`, with its MRR at each fraction of the training and its searched settings."""
    columns: dict[str, Any] = {"trial": [trial.number for trial in trials]}
    for name in ("seed", "status", "validation_mrr"):
        columns[name] = [getattr(trial, name) for trial in trials]
    mrrs = [dict(zip(trial.fractions, trial.mrrs, strict=False)) for trial in trials]
    for fraction in sorted({fraction for trial in trials for fraction in trial.fractions[:-1]}):
        columns[f"mrr_at_{fraction:.0%}"] = pa.array([by_fraction.get(fraction) for by_fraction in mrrs], pa.float64())
    columns["seconds"] = [round(trial.seconds, 1) for trial in trials]
    for name in dict.fromkeys(name for trial in trials for name in trial.settings):
        values = [trial.settings.get(name) for trial in trials]
        has_mixed_types = len({type(value) for value in values if value is not None}) > 1
        columns[name] = [None if value is None else str(value) for value in values] if has_mixed_types else values
    return pa.table(columns | {"error": pa.array([trial.error for trial in trials], pa.string())})
