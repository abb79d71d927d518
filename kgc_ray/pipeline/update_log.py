"""The net effect of a model's updates, keyed by id, so that it can be applied to another version of its graph."""

import json
from typing import Literal, Self, cast

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, ValidationError

from kgc_ray.errors import ModelError
from kgc_ray.graph.facts import Facts
from kgc_ray.graph.graph import SPLITS, SplitGraph
from kgc_ray.graph.summary import count_known_facts
from kgc_ray.graph.vocabulary import Vocabulary
from kgc_ray.inference.model_directory import MANIFEST, Model, read_manifest, read_model
from kgc_ray.io.build_graph import make_type_table
from kgc_ray.io.extend_graph import extend_graph, remove_facts
from kgc_ray.io.fact_tables import make_fact_table, match_facts
from kgc_ray.io.merge_entities import list_merges, merge_entities
from kgc_ray.io.merge_tables import GraphTables
from kgc_ray.io.names import derive_name
from kgc_ray.io.negatives import replace_negatives
from kgc_ray.io.property_values import make_property_table, subtract_properties
from kgc_ray.io.tables import FACT_SCHEMA, make_text_table
from kgc_ray.progress import log
from kgc_ray.settings import format_validation_error
from kgc_ray.storage import Directory

LOG_KEY = "update_log"  # in `Manifest.training`
LOG_FILE = "update-log.json"  # in the work directory of a run, until the manifest is written
_MIN_SHARED_FRACTION = 0.25  # of the smaller graph's facts; below it, two graphs are unrelated
_MAX_ERROR_CHARACTERS = 200  # of a validation error in a message
_TEXT_COLUMNS = ("name", "description")

_FactKey = tuple[str, str, str, int]  # head, relation, tail, day ordinal
_State = Literal["train", "valid", "test", "removed"]
_FactEntry = tuple[_FactKey, _State, int]  # with the number of updates that changed the fact
_TextHistory = dict[str, dict[str, list[str]]]  # id: column: its values, oldest first


class UpdateLog(BaseModel):
    """Changes to facts, ids, text and properties, and added types, negatives and merges. The manifest stores it."""

    facts: list[_FactEntry] = []
    entities: _TextHistory = {}
    relations: _TextHistory = {}
    types: list[tuple[str, str]] = []
    properties: _TextHistory = {}  # each version of a property is the JSON list of its values
    negatives: list[tuple[_FactKey, str]] = []  # with their splits
    merges: dict[str, str] = {}  # the id of a merged entity: the id of the entity that was kept

    @classmethod
    def from_model(cls, model: Model) -> Self:
        """Return the log of `model`. If its manifest has none, the difference from its training graph is the log."""
        if LOG_KEY not in model.manifest.training:
            return cls().append_difference(model.training_graph, model.graph) if model.training_graph else cls()
        try:
            return cls.model_validate(model.manifest.training[LOG_KEY])
        except ValidationError as error:
            problem = format_validation_error(error)[:_MAX_ERROR_CHARACTERS]
            raise ModelError(f"{LOG_KEY} in {MANIFEST} is damaged ({problem}). Copy the whole model again.") from None

    def __bool__(self) -> bool:
        return any(dict(self).values())

    def count_changes(self) -> dict[str, int]:
        """Return the numbers of added and removed facts, and of entities and relations that are new or edited.

        The numbers of added negative facts and of merged entities are included unless they are zero.
        """
        removed_count = sum(state == "removed" for _, state, _ in self.facts)
        optional_counts = {"negative_facts": len(self.negatives), "merged_entities": len(self.merges)}
        return {
            "added_facts": len(self.facts) - removed_count,
            "removed_facts": removed_count,
            "new_or_edited_entities": len(
                self.entities.keys() | self.properties.keys() | {id_ for id_, _ in self.types}
            ),
            "new_or_edited_relations": len(self.relations),
        } | {name: count for name, count in optional_counts.items() if count}

    def format_changes(self) -> str:
        """Return the nonzero counts of `count_changes` as a phrase."""
        return ", ".join(
            f"{name.replace('_', ' ')}: {count:,}" for name, count in self.count_changes().items() if count
        )

    def append_difference(self, before: SplitGraph, after: SplitGraph) -> Self:
        """Return this log followed by the changes from `before` to `after`, which must keep the indices of `before`."""
        old_facts = before.full_graph.facts
        entries = {entry[0]: entry for entry in self.facts}
        changes = {split: facts[~facts.is_in(old_facts)] for split, facts in after.splits.items()}
        for state, facts in (changes | {"removed": old_facts[~old_facts.is_in(after.full_graph.facts)]}).items():
            for key in _list_keys(facts, after):
                entries[key] = (key, cast(_State, state), entries[key][2] + 1 if key in entries else 1)
        old_types, new_types = (make_type_table(graph.entities) for graph in (before, after))
        added_types = new_types.join(old_types, ["id", "type"], join_type="left anti").to_pylist()
        added_keys = {key for key, state, _ in entries.values() if state != "removed"}
        negatives = {
            (key, split)
            for split, facts in after.negatives.items()
            for key in _list_keys(facts[~facts.is_in(before.negative_facts)], after)
        }
        return type(self)(
            facts=list(entries.values()),
            entities=_append_text_changes(self.entities, before.entities, after.entities),
            relations=_append_text_changes(self.relations, before.relations, after.relations),
            types=sorted({*self.types, *((row["id"], row["type"]) for row in added_types)}),
            properties=_append_property_changes(self.properties, before.entities, after.entities),
            negatives=sorted(negatives.union(entry for entry in self.negatives if entry[0] not in added_keys)),
            merges=self.merges | list_merges(after.entities),
        )

    def merge(self, other: "UpdateLog") -> Self:
        """Return the union of two logs. Of two entries for one fact or text, the one changed more often is kept."""
        entries = {entry[0]: entry for entry in self.facts}
        entries |= {
            key: (key, state, count)
            for key, state, count in other.facts
            if key not in entries or count > entries[key][2]
        }
        return type(self)(
            facts=list(entries.values()),
            entities=_merge_text(self.entities, other.entities),
            relations=_merge_text(self.relations, other.relations),
            types=sorted({*self.types, *other.types}),
            properties=_merge_text(self.properties, other.properties),
            negatives=sorted({*self.negatives, *other.negatives}),
            merges=other.merges | self.merges,
        )

    def apply(self, graph: SplitGraph) -> SplitGraph:
        """Return `graph` with these changes and its indices kept. An added fact that it has stays in its split."""
        facts = {
            selected: _make_key_table([key for key, state, _ in self.facts if state == selected])
            for selected in (*SPLITS, "removed")
        }
        negatives = {
            selected: _make_key_table([key for key, split in self.negatives if split == selected])
            for selected in SPLITS
        }
        removed, _ = match_facts(graph, facts.pop("removed"))
        types = pa.Table.from_pylist([{"id": id_, "type": name} for id_, name in self.types]) if self.types else None
        text = (_select_text(self.entities, graph.entities), _select_text(self.relations, graph.relations))
        tables = GraphTables(facts, *text, types, properties=_select_properties(self.properties, graph.entities))
        # Removals come first, since a removed fact may have been added as a negative.
        graph = extend_graph(remove_facts(graph, removed), replace_negatives(tables, negatives), "The update log")
        return merge_entities(graph, self.merges.items())


def read_replaced_updates(out: Directory, graph: SplitGraph) -> UpdateLog:
    """Return the log of the model at `out`, which a model of `graph` is about to replace; empty if there is none.

    Raises `ModelError` if that model has updates and `graph` is unrelated to its graph.
    """
    if not out.has_file(MANIFEST) or not ((manifest := read_manifest(out)).updates or LOG_KEY in manifest.training):
        return UpdateLog()
    try:
        model = read_model(out)
        updates = UpdateLog.from_model(model)
    except ModelError as error:
        raise ModelError(f"{error} Or add --discard-updates to replace it and lose its updates.") from None
    if not updates:
        return updates
    versions = [model.graph, model.training_graph or model.graph]
    if not any(is_related(version, graph) for version in versions):
        raise ModelError(
            f"{out} has updates ({updates.format_changes()}) and shares under {_MIN_SHARED_FRACTION:.0%} of its facts "
            "with the new graph, so they cannot be carried over. Choose another --out, or add --discard-updates."
        )
    log.info(f"Keeping the updates of {out} ({updates.format_changes()}). --discard-updates drops them.")
    return updates


def is_related(first: SplitGraph, second: SplitGraph) -> bool:
    """Return whether two graphs share enough facts to be versions of one."""
    shared_count = count_known_facts(first.full_graph, second.full_graph.facts, second)
    return shared_count >= _MIN_SHARED_FRACTION * min(len(first.full_graph.facts), len(second.full_graph.facts))


def _list_keys(facts: Facts, graph: SplitGraph) -> list[_FactKey]:
    return list(zip(*make_fact_table(facts, graph.entities, graph.relations).to_pydict().values(), strict=True))


def _make_key_table(keys: list[_FactKey]) -> pa.Table:
    return pa.Table.from_pylist([dict(zip(FACT_SCHEMA.names, key, strict=True)) for key in keys], FACT_SCHEMA)


def _encode_properties(entities: Vocabulary, ids: pa.Array) -> dict[tuple[str, str], str]:
    """Return the JSON list of values for each (id, property) that `entities` has for one of `ids`."""
    table = make_property_table(entities)
    table = table.filter(pc.is_in(table["id"], ids))
    rows = table.group_by(["id", "property"]).aggregate([("value", "list")]).to_pylist()
    return {(row["id"], row["property"]): json.dumps(sorted(row["value_list"])) for row in rows}


def _append_property_changes(history: _TextHistory, before: Vocabulary, after: Vocabulary) -> _TextHistory:
    result = {id_: dict(properties) for id_, properties in history.items()}
    if changed := pa.concat_tables([subtract_properties(after, before), subtract_properties(before, after)]):
        old, new = (_encode_properties(entities, pc.unique(changed["id"])) for entities in (before, after))
        for (id_, name), values in sorted(new.items() - old.items()):
            properties = result.setdefault(id_, {})
            properties[name] = [*properties.get(name, []), old.get((id_, name), ""), values]
    return result


def _select_properties(history: _TextHistory, entities: Vocabulary) -> pa.Table:
    """Return the property values to apply. Values that `entities` has and the log never saw are a later edit."""
    current = _encode_properties(entities, pa.array(history, pa.string()))
    return pa.Table.from_pylist(
        [
            {"id": id_, "property": name, "value": value}
            for id_, properties in history.items()
            for name, versions in properties.items()
            if current.get((id_, name)) in (None, *versions)
            for value in json.loads(versions[-1])
        ]
    )


def _get_default_text(id_: str, column: str) -> str:
    return derive_name(id_) if column == "name" else ""


def _append_text_changes(history: _TextHistory, before: Vocabulary, after: Vocabulary) -> _TextHistory:
    result = {id_: dict(columns) for id_, columns in history.items()}
    new_ids = after.ids[len(before) :]
    for id_ in new_ids:
        result.setdefault(id_, {})
    for column, old_values, new_values in (
        ("name", before.names, after.names),
        ("description", before.descriptions, after.descriptions),
    ):
        defaults = [_get_default_text(id_, column) for id_ in new_ids]
        for id_, old, new in zip(after.ids, old_values + defaults, new_values, strict=True):
            if old != new:
                columns = result.setdefault(id_, {})
                columns[column] = [*columns.get(column, []), old, new]
    return result


def _merge_text(first: _TextHistory, second: _TextHistory) -> _TextHistory:
    result = {id_: dict(columns) for id_, columns in first.items()}
    for id_, columns in second.items():
        merged = result.setdefault(id_, {})
        merged |= {column: values for column, values in columns.items() if len(values) > len(merged.get(column, ()))}
    return result


def _select_text(history: _TextHistory, vocabulary: Vocabulary) -> pa.Table:
    """Return the text to apply. Text that `vocabulary` has and the log never saw is a later edit, and is kept."""
    ids = pa.array(history, pa.string())
    indices = vocabulary.find_ids(ids)
    current = vocabulary.table.take(pa.array(indices, mask=indices < 0))
    selected: list[list[str]] = []
    for column in _TEXT_COLUMNS:
        selected.append([])
        for id_, value in zip(history, current[column].to_pylist(), strict=True):
            values = history[id_].get(column, [""])
            is_superseded = value in (None, _get_default_text(id_, column), *values)
            selected[-1].append(values[-1] if is_superseded else "")
    return make_text_table(ids, *selected)
