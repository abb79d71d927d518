"""Review decisions on suggested facts, and corrections of known facts and duplicate entities.

They are stored by id in the sibling directory MODEL.review, so they survive the replacement of the model.
"""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field, TypeAdapter

from kgc_ray.inference.audit.schemas import Correction
from kgc_ray.inference.decision_log import DecisionLog
from kgc_ray.inference.schemas import Fact, NamedFact
from kgc_ray.storage import Directory

Verdict = Literal["accepted", "rejected", "undecided"]


class Decision(NamedFact):
    """A reviewer's verdict on a fact. It also covers the fact's reverse under a symmetric or inverse relation."""

    verdict: Verdict = Field(description="`accepted`, `rejected`, or `undecided` to withdraw an earlier decision.")


class ReviewStore:
    """The decisions and corrections of one model, as of the last `refresh`."""

    def __init__(self, model_directory: Directory) -> None:
        self.directory = model_directory.get_sibling(".review")
        self.decision_log = DecisionLog(self.directory, ".json", TypeAdapter(Decision), "verdict")
        self.correction_log = DecisionLog[Correction](self.directory, ".correction", TypeAdapter(Correction), "action")

    @property
    def decisions(self) -> list[Decision]:
        """The latest decision on each suggested fact, oldest first, without withdrawn ones."""
        return self.decision_log.records

    @property
    def corrections(self) -> list[Correction]:
        """The latest correction of each known fact and entity pair, oldest first, without withdrawn ones."""
        return self.correction_log.records

    @property
    def rejected(self) -> list[Fact]:
        """The facts whose latest verdict is `rejected`."""
        return [decision for decision in self.decisions if decision.verdict == "rejected"]

    @property
    def accepted(self) -> list[Fact]:
        """The facts whose latest verdict is `accepted`."""
        return [decision for decision in self.decisions if decision.verdict == "accepted"]

    def refresh(self) -> None:
        """Read the files that other processes have added."""
        self.decision_log.refresh()
        self.correction_log.refresh()

    def record(self, record: Decision | Correction) -> None:
        """Store `record`, which overrides any earlier one with its key."""
        self.record_many([record])

    def record_many(self, records: Sequence[Decision | Correction]) -> None:
        """Store `records` in order, after all that are stored already."""
        self.decision_log.append([record for record in records if isinstance(record, Decision)])
        self.correction_log.append([record for record in records if not isinstance(record, Decision)])

    def copy_to(self, model_directory: Directory) -> None:
        """Copy the files that the store of `model_directory` lacks."""
        target = ReviewStore(model_directory)
        self.decision_log.copy_to(target.decision_log)
        self.correction_log.copy_to(target.correction_log)
