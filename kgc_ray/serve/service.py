"""The state of one replica: the current model, and a thread that polls for new review decisions and models."""

import logging
import threading
from collections.abc import Callable

from kgc_ray.progress import log
from kgc_ray.serve.batcher import Batcher
from kgc_ray.serve.loaded_model import LoadedModel, read_model_version
from kgc_ray.serve.metrics import Metrics
from kgc_ray.serve.settings import ServeSettings
from kgc_ray.storage import Directory

_POLL_INTERVAL_SECONDS = 2  # between runs of the periodic tasks
_POLLS_BEFORE_RETRY = 30  # polls to skip before reloading a version that failed, which may have been a partial copy


def suppress_progress_logs() -> None:
    """Drop the package's informational messages, which every request would repeat, except those of the server."""
    log.addFilter(lambda record: record.levelno >= logging.WARNING or record.module in ("service", "launch"))


class Service:
    """Loads `settings.model`, and reloads it whenever its manifest changes, until `stop` is called."""

    def __init__(self, settings: ServeSettings, metrics: Metrics | None = None) -> None:
        self.settings = settings
        self.metrics = metrics or Metrics()
        self.batcher = Batcher(settings.queue, self.metrics)
        self._model_directory = Directory(settings.model)
        self._stop_event = threading.Event()
        self._failed_version = ""
        self._polls_since_failure = 0
        self._activate_model(LoadedModel(settings, self.batcher.executor))
        self._polling_thread = threading.Thread(target=self._run_periodic_tasks, name="periodic-tasks", daemon=True)
        self._polling_thread.start()

    def stop(self) -> None:
        """End the polling and scoring threads, after their current tasks."""
        self._stop_event.set()
        self._polling_thread.join()
        self.batcher.executor.shutdown(cancel_futures=True)

    def sync_decisions(self) -> LoadedModel:
        """Return the current model, after it has read the decisions of other replicas."""
        loaded_model = self.loaded_model
        loaded_model.sync_decisions()
        return loaded_model

    def _activate_model(self, loaded_model: LoadedModel) -> None:
        self.loaded_model = loaded_model
        self.metrics.model_info.clear()
        self.metrics.model_info.labels(loaded_model.version).set(1)

    def _run_periodic_tasks(self) -> None:
        last_errors: dict[Callable[[], object], str] = {}  # so that a repeated error is logged once
        while not self._stop_event.wait(_POLL_INTERVAL_SECONDS):
            for task in (self.sync_decisions, self.metrics.publish_snapshot, self._reload_if_changed):
                try:
                    task()
                except Exception as error:  # the current model keeps serving
                    if last_errors.get(task) != str(error):
                        log.warning(f"Still serving version {self.loaded_model.version}. {error}")
                    last_errors[task] = str(error)

    def _reload_if_changed(self) -> None:
        version = read_model_version(self._model_directory)
        if version == self._failed_version and self._polls_since_failure < _POLLS_BEFORE_RETRY:
            self._polls_since_failure += 1
        elif version and version != self.loaded_model.version:
            try:
                self._activate_model(LoadedModel(self.settings, self.batcher.executor, is_replacement=True))
            except Exception:
                self._failed_version, self._polls_since_failure = version, 0
                self.metrics.failed_loads.inc()
                raise
            log.info(f"Now serving version {self.loaded_model.version} of {self._model_directory}.")
