"""The decisions of a search: Optuna proposes settings, and successive halving stops the poor trials early.

Both depend only on the stored trials. Ray Tune's own searcher and scheduler keep their history in pickles, which
cannot be extended by more trials or opened by another version.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import optuna
from optuna.distributions import FloatDistribution
from optuna.trial import FrozenTrial, TrialState

from kgc_ray.pipeline.tune_results import Trial
from kgc_ray.pipeline.tune_space import SearchSpace
from kgc_ray.progress import log

STAGE_FRACTIONS = (0.1, 0.3, 1.0)  # of the full training
_PROMOTED_FRACTION = 1 / 3  # of the trials that reach a stage, which continue to the next
_RANDOM_TRIAL_COUNT = 5  # finished trials before Optuna's model replaces random sampling
_MAX_PROPOSALS = 100  # of settings that were tried already, after which the space counts as exhausted
_SIGNIFICANT_DIGITS = 3  # of a proposed real number
_STATES = {
    "unfinished": TrialState.RUNNING,
    "complete": TrialState.COMPLETE,
    "stopped": TrialState.PRUNED,
    "failed": TrialState.PRUNED,  # Optuna ignores a failed trial, and would propose its settings again
}


@dataclass
class TrialQueue:
    """Runs each of `pending` to its last stage. An implementation of `kgc_ray.distributed.tune.Search`."""

    pending: list[Trial]
    save: Callable[[], None]  # called after each change of a trial

    def propose_job(self) -> Trial | None:
        """Return the next trial to run, or None if there is none."""
        return self.pending.pop(0) if self.pending else None

    def record_result(self, job: Trial, result: tuple[float, float]) -> bool:
        """Store the validation MRR and the duration of the next stage of `job`, and return whether it continues."""
        mrr, seconds = result
        job.mrrs.append(mrr)
        job.seconds += seconds
        if len(job.mrrs) == len(job.fractions):
            job.status = "complete"
        elif self._should_stop(job):
            job.status = "stopped"
        log.info(
            f"Trial {job.number}, seed {job.seed}: validation MRR {mrr:.4f} after "
            f"{job.fractions[len(job.mrrs) - 1]:.0%} of the training{', stopped' * (job.status == 'stopped')}."
        )
        self.save()
        return job.status == "unfinished"

    def record_failure(self, job: Trial, reason: str) -> None:
        """Mark `job` as failed."""
        job.status, job.error = "failed", reason
        log.warning(f"Trial {job.number}, seed {job.seed} failed: {reason}")
        self.save()

    def is_over(self) -> bool:
        """Return whether to abandon the running trials."""
        return False

    def _should_stop(self, trial: Trial) -> bool:
        return False


@dataclass
class SettingsSearch(TrialQueue):
    """Resumes `pending`, then appends new trials to `trials`. Trial 0, the defaults, is never stopped."""

    trials: list[Trial]
    space: SearchSpace
    max_trials: int | None
    deadline: float = math.inf  # of `time.monotonic`
    reserved_trainings: float = 0.0  # full trainings that must follow the search before the deadline

    @property
    def has_work(self) -> bool:
        """Whether a trial remains to be resumed or started."""
        return not self.is_over() and bool(self.pending or self._propose_settings())

    def propose_job(self) -> Trial | None:
        if self.is_over():
            return None
        if self.pending:
            return self.pending.pop(0)
        if not (settings := self._propose_settings()):
            return None
        first = self.trials[0]
        self.trials.append(
            Trial(number=len(self.trials), seed=first.seed, settings=settings, fractions=first.fractions)
        )
        self.save()
        return self.trials[-1]

    def is_over(self) -> bool:
        """The search ends if trial 0 fails. The deadline applies once trial 0 is complete."""
        first = self.trials[0]
        reserved_seconds = self.reserved_trainings * first.seconds / sum(first.fractions)
        is_late = time.monotonic() + reserved_seconds >= self.deadline
        return first.status == "failed" or (first.status == "complete" and is_late)

    def _should_stop(self, trial: Trial) -> bool:
        stage = len(trial.mrrs) - 1
        mrrs = [other.mrrs[stage] for other in self.trials if len(other.mrrs) > stage]
        return trial.number > 0 and trial.mrrs[stage] < float(np.quantile(mrrs, 1 - _PROMOTED_FRACTION))

    def _propose_settings(self) -> dict[str, Any] | None:
        """Return settings that no trial has, or None if the trial count is reached or the space is exhausted."""
        if len(self.trials) >= (self.max_trials or math.inf):
            return None
        seed = int(np.random.SeedSequence([self.trials[0].seed, len(self.trials)]).generate_state(1)[0])
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIAL_COUNT, seed=seed)
            study = optuna.create_study(sampler=sampler, direction="maximize")
            study.add_trials([self._convert_trial(trial) for trial in self.trials[1:]])
            for _ in range(_MAX_PROPOSALS):
                settings = {name: self._round(name, value) for name, value in study.ask(self.space).params.items()}
                if all(settings != trial.settings for trial in self.trials):
                    return settings
                if study.sampler is sampler:  # it would keep proposing the best settings
                    study.sampler = optuna.samplers.RandomSampler(seed)
        finally:
            optuna.logging.set_verbosity(verbosity)
        return None

    def _convert_trial(self, trial: Trial) -> FrozenTrial:
        return optuna.trial.create_trial(
            state=_STATES[trial.status],
            value=trial.validation_mrr,
            params=trial.settings,
            distributions=self.space,
            intermediate_values=dict(enumerate(trial.mrrs)),
        )

    def _round(self, name: str, value: Any) -> Any:
        distribution = self.space[name]
        if not isinstance(distribution, FloatDistribution) or distribution.step:
            return value
        digits = _SIGNIFICANT_DIGITS + int(math.log10(max(abs(value) / (distribution.high - distribution.low), 1)))
        return min(max(float(f"{value:.{digits}g}"), distribution.low), distribution.high)
