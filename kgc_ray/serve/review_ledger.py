"""The stored decisions as they relate to the served graph: what each covers, and whether it can still be changed."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from kgc_ray.errors import KgcError, ModelError
from kgc_ray.graph.membership import find_known
from kgc_ray.inference.audit.schemas import EntityPair, FactCorrection, PairCorrection
from kgc_ray.inference.decision_log import UNDECIDED, DecisionLog, LogEntry
from kgc_ray.inference.formatting import format_named_facts
from kgc_ray.inference.ranker import Ranker
from kgc_ray.inference.review import Decision
from kgc_ray.inference.schemas import Fact, NamedFact
from kgc_ray.serve.review_schemas import (
    AnyStoredDecision,
    HistoryQuery,
    HistoryResponse,
    StoredDecision,
    StoredFactCorrection,
    StoredPairCorrection,
    WriteOptions,
)

Subject = Fact | EntityPair  # what a decision is about
_GRAPH_CHANGES = ("accepted", "remove", "replace", "merge")  # the verdicts that `kgc update` applies


class ReviewConflictError(KgcError):
    """A decision was not stored, because the stored decision or the graph differs from what the reviewer saw."""

    def __init__(self, message: str, stored_decision: AnyStoredDecision | None) -> None:
        super().__init__(message)
        self.stored_decision = stored_decision


def list_entity_ids(subject: Subject) -> tuple[str, str]:
    """Return the ids of the two entities of `subject`."""
    return (subject.head, subject.tail) if isinstance(subject, Fact) else (subject.first, subject.second)


class Ledger[S: AnyStoredDecision](ABC):
    """The records of one class in a `DecisionLog`. A subclass defines when the graph has a decision's change."""

    record_class: type[Decision | FactCorrection | PairCorrection]
    stored_class: type[S]
    applied_message: str  # why a decision cannot change after the graph has

    def __init__(self, log: DecisionLog[Any], ranker: Ranker) -> None:
        self.log = log
        self._ranker = ranker
        self._graph = ranker.graph.full_graph
        ids = self._graph.relations.ids
        self._inverses = {
            ids[index]: ids[other] for index, other in enumerate(self._graph.logic.inverses) if other >= 0
        }
        entities = self._graph.entities
        self._kept_ids = {  # by the id of each entity that an update has merged into another
            entities.ids[index]: entities.ids[entities.merge_targets[index]]
            for index in np.flatnonzero(~entities.build_mask())
        }

    @abstractmethod
    def mark_applied(self, subjects: Sequence[Any]) -> list[bool]:
        """Return for each of `subjects` whether the graph is in the state to which a decision could change it."""

    def add_reverse[T: Subject](self, subject: T) -> list[T | Fact]:
        """Return `subject` and, if it is a fact of a symmetric or inverse relation, its reverse."""
        if not isinstance(subject, Fact) or subject.relation not in self._inverses:
            return [subject]
        inverse = self._inverses[subject.relation]
        return [subject, Fact(head=subject.tail, relation=inverse, tail=subject.head, time=subject.time)]

    def list_keys(self, subject: Subject) -> set[Hashable]:
        """Return the keys under which a decision that covers `subject` may be stored."""
        return {member.key for member in self.add_reverse(subject)}

    def find_entry(self, subject: Subject) -> LogEntry[Any] | None:
        """Return the decision that covers `subject`, or None."""
        return self.log.find_latest(self.list_keys(subject))

    def list_entries(self) -> list[LogEntry[Any]]:
        """Return the decisions, oldest first. Of those on a fact and on its reverse, only the later one counts."""
        entries = (entry for entry in self.log.entries.values() if isinstance(entry.record, self.record_class))
        return [entry for entry in entries if self.find_entry(entry.record) is entry]

    def describe_entries(self, entries: Sequence[LogEntry[Any] | None]) -> list[S | None]:
        """Return each of `entries` as it appears in a response."""
        flags = iter(self.mark_applied([entry.record for entry in entries if entry]))
        return [
            self.stored_class(
                **dict(entry.record),
                revision=entry.revision,
                reviewer=entry.reviewer,
                applied=next(flags) and self.log.get_verdict(entry.record) in _GRAPH_CHANGES,
            )
            if entry
            else None
            for entry in entries
        ]

    def read_history(self, query: HistoryQuery) -> HistoryResponse[S]:
        """Return the number of decisions, and the page of them that `query` selects."""
        entries = self.list_entries()
        matching = [entry for entry in reversed(entries) if self._matches_query(entry, query)]
        return HistoryResponse(
            counts=Counter(self.log.get_verdict(entry.record) for entry in entries),
            matching=len(matching),
            latest=list(filter(None, self.describe_entries(matching[query.offset : query.offset + query.limit]))),
        )

    def record_decision(self, record: Any, options: WriteOptions, *, is_graph_current: bool) -> S | None:
        """Store `record`, and return it as it appears in a response, or None if it is a withdrawal.

        Args:
            record: An instance of `record_class`.
            options: The reviewer, and the revision that `record` replaces.
            is_graph_current: False if the model directory has a version that this replica has not loaded.

        Raises:
            ReviewConflictError: Another decision is stored than `options` expects, or the graph has changed.
            ModelError: `record` replaces a decision that the unloaded version may have applied.
        """
        verdict = self.log.get_verdict(record)
        while True:
            self.log.refresh()
            entry = self.find_entry(record)
            [stored] = self.describe_entries([entry])
            revision = entry.revision if entry else ""
            if options.expected_revision not in (None, revision):
                raise ReviewConflictError(_describe_conflict(entry, options), stored)
            stored_verdict = self.log.get_verdict(entry.record) if entry else UNDECIDED
            if stored and stored_verdict in _GRAPH_CHANGES and verdict != stored_verdict:
                if stored.applied:
                    raise ReviewConflictError(self.applied_message, stored)
                if not is_graph_current:
                    raise ModelError("A new model is being loaded, which may include this decision. Try again shortly.")
            if options.expected_revision == "" and verdict not in _GRAPH_CHANGES and self.mark_applied([record])[0]:
                raise ReviewConflictError(self.applied_message, None)  # the reviewer saw an older graph
            if self.log.compare_and_append(record, self.list_keys(record), revision, options.reviewer):
                return self.describe_entries([self.find_entry(record)])[0]

    def _matches_query(self, entry: LogEntry[Any], query: HistoryQuery) -> bool:
        record = entry.record
        name_fields = ("head", "relation", "tail") if isinstance(record, NamedFact) else ("first", "second")
        text = " ".join(getattr(record, f"{field}_name") for field in name_fields)
        return (
            query.verdict in ("", self.log.get_verdict(record))
            and query.entity in ("", *list_entity_ids(record))
            and query.reviewer in ("", entry.reviewer)
            and query.q.strip().casefold() in text.casefold()
        )

    def _mark_known(self, facts: Sequence[Fact]) -> list[bool]:
        kept_ids = self._kept_ids
        facts = [
            fact.model_copy(
                update={"head": kept_ids.get(fact.head, fact.head), "tail": kept_ids.get(fact.tail, fact.tail)}
            )
            for fact in facts
        ]
        indexed = self._ranker.find_facts(facts)
        known = format_named_facts(self._graph, indexed[find_known(self._graph, indexed)])
        known_keys = {fact.key for fact in known}
        return [fact.key in known_keys for fact in facts]


class SuggestionLedger(Ledger[StoredDecision]):
    """The decisions on suggested facts."""

    record_class = Decision
    stored_class = StoredDecision
    applied_message = "This fact is in the graph now. Only `kgc update` can remove it."

    def mark_applied(self, subjects: Sequence[Fact]) -> list[bool]:
        """Return whether the graph has each fact."""
        return self._mark_known(subjects)


class FindingLedger(Ledger[StoredFactCorrection]):
    """The decisions on facts of the graph."""

    record_class = FactCorrection
    stored_class = StoredFactCorrection
    applied_message = "This fact is no longer in the graph. Only `kgc update` can add it again."

    def mark_applied(self, subjects: Sequence[Fact]) -> list[bool]:
        """Return whether the graph lacks each fact."""
        return [not is_known for is_known in self._mark_known(subjects)]


class DuplicateLedger(Ledger[StoredPairCorrection]):
    """The decisions on pairs of entities."""

    record_class = PairCorrection
    stored_class = StoredPairCorrection
    applied_message = "One of these entities has been merged in the graph, which cannot be undone."

    def mark_applied(self, subjects: Sequence[EntityPair]) -> list[bool]:
        """Return whether an entity of each pair has been merged into another."""
        return [pair.first in self._kept_ids or pair.second in self._kept_ids for pair in subjects]


def _describe_conflict(entry: LogEntry[Any] | None, options: WriteOptions) -> str:
    if not entry:
        return "That decision has been undone already."
    if options.reviewer and entry.reviewer == options.reviewer:
        return "You have decided this already, on another page."
    return "Another reviewer has decided this in the meantime."
