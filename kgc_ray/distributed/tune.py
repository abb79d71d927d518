"""Execution of a search's trials on Ray Tune. The search itself keeps the results, so that it can resume anywhere."""

import io
import logging
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any, Protocol

from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from kgc_ray.distributed.errors import WORKER_KILLED_MESSAGE, describe_failure
from kgc_ray.distributed.resources import ClusterResources
from kgc_ray.distributed.session import override_environment
from kgc_ray.distributed.task import prepare_worker
from kgc_ray.errors import KgcError

_VARIABLES = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Tune's handler would return as if the search had finished
    "RAY_CHDIR_TO_TRIAL_DIR": "0",  # settings may hold relative paths
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_PRINT_ALL_TRIAL_ERRORS": "0",
    "TUNE_FORCE_TRIAL_CLEANUP_S": "1",  # bounds the wait for a trial that is stopped during a stage
}


class Search(Protocol):
    """Proposes jobs and receives their results, on the driver. A job is picklable and runs in one or more stages."""

    def propose_job(self) -> Any | None:
        """Return the next job, or None if no more will follow."""

    def record_result(self, job: Any, result: Any) -> bool:
        """Store the result of the next stage of `job`, and return whether to run another stage."""

    def record_failure(self, job: Any, reason: str) -> None:
        """Store that `job` has failed."""

    def is_over(self) -> bool:
        """Return whether to abandon the running jobs."""


def run_search(search: Search, run_stage: Callable[[Any, int], Any], worker_count: int | None) -> None:
    """Run the jobs of `search` in the open Ray session, `worker_count` at a time, each on one GPU if there are any.

    `run_stage(job, index)` runs on a worker, where `index` counts the job's earlier stages in this call.
    """
    resources = ClusterResources.from_cluster()
    resources.wait_for_release()
    allocation = resources.allocate_workers(worker_count, int(resources.max_gpus > 0), is_compute_bound=True)
    trainable = tune.with_parameters(_Trainable, run_stage=run_stage, thread_count=allocation.cpus_per_worker)
    searcher = _Searcher(search)
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)  # failures are reported through `search`
    with (
        override_environment(_VARIABLES),
        tempfile.TemporaryDirectory(prefix="kgc-tune-") as temporary_directory,
        redirect_stdout(io.StringIO()),  # Tune prints its configuration even with verbose=0
    ):
        tune.Tuner(
            tune.with_resources(trainable, {"cpu": allocation.cpus_per_worker, "gpu": allocation.gpus_per_worker}),
            tune_config=tune.TuneConfig(
                search_alg=searcher,
                scheduler=_Scheduler(searcher),
                num_samples=-1,
                max_concurrent_trials=allocation.worker_count,
                reuse_actors=True,  # a new process would import torch again
            ),
            run_config=tune.RunConfig(
                storage_path=temporary_directory,
                stop=_Stopper(search),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        ).fit()


class _Trainable(tune.Trainable):
    def setup(self, config: dict[str, Any], run_stage: Callable[[Any, int], Any], thread_count: int) -> None:
        prepare_worker(thread_count)
        self._run_stage = run_stage

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def step(self) -> dict[str, Any]:
        try:
            return {"result": self._run_stage(self.config["job"], self.iteration)}
        except Exception as error:  # some settings may fail, and the search continues
            return {"failure": str(error) if isinstance(error, KgcError) else describe_failure(error)}


class _Searcher(Searcher):
    def __init__(self, search: Search) -> None:
        super().__init__()
        self.search = search
        self.jobs: dict[str, Any] = {}  # by Tune's trial id

    def suggest(self, trial_id: str) -> Any:
        if (job := self.search.propose_job()) is None:
            return Searcher.FINISHED
        self.jobs[trial_id] = job
        return {"job": job}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        if error:
            self.search.record_failure(self.jobs[trial_id], WORKER_KILLED_MESSAGE)

    def save(self, checkpoint_path: str) -> None:
        pass


class _Scheduler(FIFOScheduler):
    def __init__(self, searcher: _Searcher) -> None:
        super().__init__()
        self._searcher = searcher

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> Any:
        search, job = self._searcher.search, self._searcher.jobs[trial.trial_id]
        if "failure" in result:
            search.record_failure(job, result["failure"])
            return self.STOP
        return self.CONTINUE if search.record_result(job, result["result"]) else self.STOP


class _Stopper(tune.Stopper):
    def __init__(self, search: Search) -> None:
        self._search = search

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self._search.is_over()
