"""Validates queries and facts, and resolves their ids, names and dates to the graph's indices."""

from collections.abc import Collection, Mapping, Sequence, Sized
from dataclasses import dataclass
from datetime import date
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import ValidationError

from kgc_ray.errors import QueryError, prefix_query_errors
from kgc_ray.graph.facts import FIRST_STEP_TIME, NEW_ENTITY, NO_TIME, Facts
from kgc_ray.graph.graph import SplitGraph
from kgc_ray.graph.vocabulary import Vocabulary
from kgc_ray.inference.evidence import EvidenceFilter
from kgc_ray.inference.schemas import Fact, NewEntity, PredictRequest
from kgc_ray.io.dates import DATE_FORM, parse_formatted_time, parse_time
from kgc_ray.io.merge_entities import redirect_facts
from kgc_ray.settings import format_validation_error

FactInput = Fact | Mapping[str, Any] | Sequence[Any]  # (head, relation, tail[, time]), or a mapping with those keys


@dataclass(frozen=True)
class ResolvedQuery:
    """A request that has been validated against the graph, so that it cannot fail the batch that it joins."""

    request: PredictRequest
    entity: int  # index of the query entity, or NEW_ENTITY
    relation: int  # directed: 2 * index to predict tails, and 2 * index + 1 to predict heads
    time: int  # day ordinal, or NO_TIME
    new_entity_text: tuple[str, str]  # name and description, both empty unless the entity is new
    candidate_mask: np.ndarray | None  # [entities] which ones may be answers; None allows all
    evidence_filter: EvidenceFilter | None


def resolve_query(graph: SplitGraph, fields: PredictRequest | Mapping[str, Any]) -> ResolvedQuery:
    """Return the query that `fields` describes. Raises `QueryError`, naming the invalid field."""
    try:
        request = PredictRequest.model_validate(convert_cells(fields) if isinstance(fields, Mapping) else fields)
    except ValidationError as error:
        raise QueryError(f"Invalid query: {format_validation_error(error)}") from None
    relation = 2 * _resolve_field("relation", graph.relations, request.relation) + (request.head is None)
    time = _resolve_time(graph, request.time)
    candidate_mask = None
    if request.types or request.candidates or graph.entities.has_merged_entities:
        with prefix_query_errors("candidates"):
            candidate_mask = graph.entities.build_mask(request.candidates)
        with prefix_query_errors("types"):
            candidate_mask &= graph.entities.build_mask(types=request.types)
    filters = candidate_mask, EvidenceFilter.from_names(graph, request.evidence_types, request.evidence_relations)
    entity = request.head or request.tail
    if isinstance(entity, NewEntity):
        return ResolvedQuery(request, NEW_ENTITY, relation, time, (entity.name, entity.description), *filters)
    entity_index = _resolve_field("head" if request.head else "tail", graph.entities, str(entity))
    return ResolvedQuery(request, entity_index, relation, time, ("", ""), *filters)


def resolve_fact(graph: SplitGraph, fact: FactInput) -> tuple[int, int, int, int]:
    """Return the head, relation and tail indices and the day of `fact`, which holds ids or names."""
    has_names = isinstance(fact, Fact | Mapping)
    if not has_names and (isinstance(fact, str) or not isinstance(fact, Sized) or len(fact) not in (3, 4)):
        raise QueryError(f"{fact!r} is not a fact. Give a head, a relation, a tail and, if needed, a time.")
    fields = dict(fact if isinstance(fact, Fact | Mapping) else zip(Fact.model_fields, fact, strict=False))
    try:
        validated = Fact.model_validate(convert_cells(fields))
    except ValidationError as error:
        raise QueryError(f"Invalid fact: {format_validation_error(error)}") from None
    return (
        _resolve_field("head", graph.entities, validated.head),
        _resolve_field("relation", graph.relations, validated.relation),
        _resolve_field("tail", graph.entities, validated.tail),
        _resolve_time(graph, validated.time),
    )


def find_facts(graph: SplitGraph, facts: Sequence[Fact]) -> Facts:
    """Convert `facts` from ids to indices, dropping those with an id that `graph` lacks.

    The id of a merged entity gives the entity that it was merged into.
    """
    if not facts:  # skips the lookup, which hashes every id of the graph
        return graph.test[:0]
    columns = [
        vocabulary.find_ids(pa.array([getattr(fact, field) for fact in facts], pa.string()))
        for field, vocabulary in (("head", graph.entities), ("relation", graph.relations), ("tail", graph.entities))
    ]
    times = np.array([parse_formatted_time(fact.time) for fact in facts], np.int32)
    table = np.stack([*columns, times], axis=1, dtype=np.int32)
    return redirect_facts(Facts(table[(table >= 0).all(axis=1)]), graph.entities.merge_targets)


def convert_cells(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return `fields` with its ids and time as text. A DataFrame's rows hold them as numbers, NaN or timestamps."""
    converted = {name: _convert_cell(value) if name in Fact.model_fields else value for name, value in fields.items()}
    if isinstance(candidates := fields.get("candidates"), Collection) and not isinstance(candidates, str):
        converted["candidates"] = list(map(_convert_cell, candidates))
    return converted


def _convert_cell(value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, Real | date):
        return value
    if value != value:  # NaN or NaT
        return None
    return str(value).removesuffix(".0")


def _resolve_field(field: str, vocabulary: Vocabulary, id_or_name: str) -> int:
    with prefix_query_errors(field):
        return vocabulary.resolve(id_or_name)


def _resolve_time(graph: SplitGraph, text: str | None) -> int:
    full_graph = graph.full_graph
    time = parse_time(text, "steps" if full_graph.has_time_steps else None) if text else NO_TIME
    time_form = "Write the time as an integer step." if full_graph.has_time_steps else DATE_FORM
    if time is None or (time != NO_TIME and (time >= FIRST_STEP_TIME) != full_graph.has_time_steps):
        raise QueryError(f"time: {text!r} is not a {'step' if full_graph.has_time_steps else 'date'}. {time_form}")
    if time != NO_TIME and not full_graph.is_temporal:
        raise QueryError("time: This graph's facts have no times. Omit the time.")
    if time == NO_TIME and full_graph.is_temporal and full_graph.facts.times.all():
        raise QueryError(f"time: This graph's facts have times, so a query needs a time too. {time_form}")
    return time
