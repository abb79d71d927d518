"""The output directory of `kgc tune`: the state of the search, the table of trials and the best recipe."""

from typing import Any

import numpy as np
import yaml
from pydantic import BaseModel, ValidationError

from kgc_ray.errors import InputError, SettingsError
from kgc_ray.io.writers import write_rows
from kgc_ray.models.context import Overrides
from kgc_ray.pipeline.tune_results import SeedComparison, SeedSummary, Trial, TuningResult, build_trial_table
from kgc_ray.settings import format_validation_error
from kgc_ray.storage import Directory

_STATE_FILE = "search.json"
_TABLE_FILE = "trials.csv"
_RECIPE_FILE = "best.yaml"
_WORK_DIRECTORY = "checkpoints"


class _SearchState(BaseModel):
    identity: dict[str, Any]  # what a resumed search must keep
    trials: list[Trial] = []
    repetitions: list[Trial] = []


class SearchDirectory:
    """A search's trials, which are stored in `directory`. `overrides` are the settings of every trial.

    A search with the same `identity` resumes. Any other is an error, unless `force` discards it.
    """

    def __init__(self, directory: Directory, overrides: Overrides, identity: dict[str, Any], *, force: bool) -> None:
        self._directory = directory
        self._overrides = overrides
        self.work_directory = directory / _WORK_DIRECTORY
        self._state = _SearchState(identity=identity)
        if not directory.has_file(_STATE_FILE):
            if file_names := directory.list_files():
                raise SettingsError(
                    f"{directory} holds files that are not a search's, such as {file_names[0]}. Choose another --out."
                )
        elif force:
            self.work_directory.delete_tree()
            directory.delete_file(_RECIPE_FILE)
        else:
            self._state = self._read_state(identity)
        self.trials, self.repetitions = self._state.trials, self._state.repetitions

    def save(self) -> None:
        """Write the state and the table, and the recipe if a trial is complete."""
        self._directory.write_json(_STATE_FILE, self._state.model_dump(mode="json"))
        with self._directory.write_atomically(_TABLE_FILE) as temporary_path:
            write_rows(temporary_path, build_trial_table(self.trials + self.repetitions))
        if self.trials[0].status == "complete":
            content = yaml.safe_dump(self.build_result().settings, sort_keys=False, allow_unicode=True)
            self._directory.write_bytes(_RECIPE_FILE, content.encode())

    def find_top_trial(self) -> Trial:
        """Return the complete trial with the highest validation MRR. A tie goes to the earlier one."""
        return max(self.trials, key=lambda trial: trial.validation_mrr or 0.0)

    def build_result(self) -> TuningResult:
        """Return the result so far. The best trial is the top one, unless the defaults beat it on other seeds."""
        comparison = self._compare_seeds()
        best = self.trials[0] if comparison and comparison.gain.mean < 0 else self.find_top_trial()
        return TuningResult(
            recipe=str(self._directory / _RECIPE_FILE),
            table=str(self._directory / _TABLE_FILE),
            best_trial=best.number,
            settings=self._overrides | best.settings,
            validation_mrr=best.mrrs[-1],
            default_validation_mrr=self.trials[0].mrrs[-1],
            seeds=comparison,
            trials=self.trials + self.repetitions,
        )

    def _compare_seeds(self) -> SeedComparison | None:
        number = self.find_top_trial().number
        mrrs = {(trial.number, trial.seed): trial.mrrs[-1] for trial in self.repetitions if trial.status == "complete"}
        seeds = sorted(seed for other, seed in mrrs if other == number and (0, seed) in mrrs)
        if len(seeds) < 2:
            return None
        tuned, defaults = np.array([[mrrs[other, seed] for seed in seeds] for other in (number, 0)])
        return SeedComparison(
            trial=number,
            tuned=SeedSummary.from_values(tuned),
            defaults=SeedSummary.from_values(defaults),
            gain=SeedSummary.from_values(tuned - defaults),
        )

    def _read_state(self, identity: dict[str, Any]) -> _SearchState:
        try:
            state = _SearchState.model_validate(self._directory.read_json(_STATE_FILE))
        except ValidationError as error:
            raise InputError(
                f"{self._directory}/{_STATE_FILE} is damaged ({format_validation_error(error)}). "
                "Add --force to start again."
            ) from None
        if not any(trial.mrrs for trial in state.trials):  # it has no result to lose
            return _SearchState(identity=identity)
        if names := [name for name in state.identity | identity if state.identity.get(name) != identity.get(name)]:
            raise SettingsError(
                f"{self._directory} holds a search that differs in: {', '.join(names)}. "
                "Undo that to resume it, or add --force to start again."
            )
        return state
