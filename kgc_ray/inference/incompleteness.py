"""The estimate of each relation's incompleteness, as results for users."""

from typing import Literal

from pydantic import BaseModel, Field

from kgc_ray.calibration.scorer import CalibratedScorer


class RelationIncompleteness(BaseModel):
    """The estimated number of true facts that one relation lacks, and the counts behind it."""

    relation: str = Field(description="The relation's id.")
    relation_name: str = Field(description="The relation's name.")
    fact_count: int = Field(description="Number of known facts.")
    missing_fraction: float = Field(description="Estimated fraction of the true facts that are missing. It errs low.")
    missing_count: int = Field(description="Estimated number of missing facts.")
    basis: Literal["rule", "graph", "default"] = Field(
        description="`rule` if a near-certain rule concludes facts of this relation, `graph` if only other relations "
        "have one, and `default` if none has."
    )
    rule_cases: int | None = Field(description="Number of facts that the relation's most certain rule concludes.")
    rule_violations: int | None = Field(description="How many of those are missing.")


def list_incompleteness(calibrated_scorer: CalibratedScorer) -> list[RelationIncompleteness]:
    """Return each relation's estimate, in descending order of missing facts. It is empty if there is no estimate."""
    graph, estimate = calibrated_scorer.graph, calibrated_scorer.incompleteness
    if not estimate:
        return []
    counts = {relation: (cases, violations) for relation, violations, cases in zip(*estimate.rules, strict=True)}
    results = []
    for relation, (size, fraction) in enumerate(zip(graph.relation_sizes, estimate.missing_fractions, strict=True)):
        cases, violations = counts.get(relation, (None, None))
        results.append(
            RelationIncompleteness(
                relation=graph.relations.ids[relation],
                relation_name=graph.relations.names[relation],
                fact_count=size,
                missing_fraction=fraction,
                missing_count=round(size * fraction / (1 - fraction)),
                basis="rule" if cases else "graph" if counts else "default",
                rule_cases=cases,
                rule_violations=violations,
            )
        )
    return sorted(results, key=lambda result: -result.missing_count)
