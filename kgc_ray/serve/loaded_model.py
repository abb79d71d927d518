"""One loaded version of the served model, with its search index, its review decisions and its review queues."""

import hashlib
import threading
from concurrent.futures import Executor

from kgc_ray.errors import KgcError, ModelError
from kgc_ray.inference.model_directory import MANIFEST
from kgc_ray.inference.review import Decision, ReviewStore
from kgc_ray.inference.schemas import ScoredFact
from kgc_ray.inference.search import EntitySearch
from kgc_ray.pipeline.load_model import load_model
from kgc_ray.progress import log
from kgc_ray.serve.review_ledger import DuplicateLedger, FindingLedger, SuggestionLedger
from kgc_ray.serve.review_queues import ReviewQueue
from kgc_ray.serve.review_sources import ReviewFile, ReviewSources
from kgc_ray.serve.settings import ServeSettings
from kgc_ray.storage import Directory


def read_model_version(directory: Directory) -> str | None:
    """Return a short hash of the manifest in `directory`, or None if it has none."""
    if not directory.has_file(MANIFEST):
        return None
    return hashlib.sha256(directory.read_bytes(MANIFEST)).hexdigest()[:12]


class LoadedModel:
    """Loads and warms up `settings.model`. Review queues are computed on demand, with `scoring_executor`.

    If `is_replacement`, an unreadable `settings.suggestions` is logged and ignored, so that the model is adopted.
    """

    def __init__(self, settings: ServeSettings, scoring_executor: Executor, *, is_replacement: bool = False) -> None:
        self._directory = Directory(settings.model)
        version = read_model_version(self._directory)
        self.ranker = load_model(self._directory, llm=settings.llm, llm_url=settings.llm_url)
        if not version or version != read_model_version(self._directory):
            raise ModelError(f"{self._directory} was replaced while it was being read. Try again.")
        self.version = version

        self.review_file = ReviewFile()
        try:
            if settings.suggestions:
                self.review_file = ReviewFile.from_address(settings.suggestions, self.ranker.graph)
        except (KgcError, OSError) as error:
            if not is_replacement:
                raise
            log.warning(f"--suggestions is ignored for version {version}, which makes its own suggestions. {error}")

        self.review_store = ReviewStore(self._directory)
        self.suggestion_ledger = SuggestionLedger(self.review_store.decision_log, self.ranker)
        self.finding_ledger = FindingLedger(self.review_store.correction_log, self.ranker)
        self.duplicate_ledger = DuplicateLedger(self.review_store.correction_log, self.ranker)
        sources = ReviewSources(self.ranker, scoring_executor, self.review_file)

        def rerank_suggestions(suggestions: list[ScoredFact]) -> list[ScoredFact]:
            self.sync_decisions()  # another thread may have read decisions that the ranker does not have yet
            return sources.rerank_suggestions(suggestions)

        self.suggestion_queue = ReviewQueue(self.suggestion_ledger, sources.list_suggestions, rerank_suggestions)
        self.finding_queue = ReviewQueue(self.finding_ledger, sources.list_findings)
        self.duplicate_queue = ReviewQueue(self.duplicate_ledger, sources.list_duplicates)
        self._applied_decisions: list[Decision] | None = None
        self._sync_lock = threading.Lock()
        self.sync_decisions()

        self.entity_search = EntitySearch(self.ranker.graph.full_graph)
        self.ranker.warm_up()
        self.entity_search.search(self.ranker.graph.entities.ids[0], 1)  # normalizes the names

    def sync_decisions(self) -> None:
        """Read the decisions of other replicas, and make the ranker's probabilities obey all that are stored."""
        with self._sync_lock:
            self.review_store.refresh()
            if (decisions := self.review_store.decisions) is not self._applied_decisions:
                self.ranker.apply_decisions(decisions)
                self._applied_decisions = decisions

    def is_current(self) -> bool:
        """Return whether the model directory still holds this version."""
        return read_model_version(self._directory) == self.version
