"""The typed property values of entities."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

PROPERTY_SCHEMA = pa.schema(
    {
        "entity": pa.int32(),  # index in the entity vocabulary
        "property": pa.string(),
        "kind": pa.string(),  # of the whole property: number, date, latitude, longitude, category or text
        "value": pa.string(),  # as in the input
        "number": pa.float64(),  # the number, day ordinal or degrees; null if `value` is not one
    }
)


@dataclass(frozen=True, eq=False)
class Properties:
    """A table of `PROPERTY_SCHEMA` with one row per value, sorted by property, entity and value."""

    table: pa.Table = field(default_factory=PROPERTY_SCHEMA.empty_table)

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def select_first_entities(self, entity_count: int) -> "Properties":
        """Return the values of the entities whose index is below `entity_count`."""
        return Properties(self.table.filter(pc.less(self.table["entity"], entity_count)))

    def summarize_values(self) -> dict[str, dict[str, Any]]:
        """Return the `kind` and the number of `values` of each property, most frequent first."""
        counts = self.table.group_by(["property", "kind"]).aggregate([([], "count_all")])
        rows = counts.sort_by([("count_all", "descending"), ("property", "ascending")]).to_pylist()
        return {row["property"]: {"kind": row["kind"], "values": row["count_all"]} for row in rows}

    def compute_fingerprint(self) -> str:
        """Return the SHA-256 hex digest of every entity index, property and value."""
        digest = hashlib.sha256(self.table["entity"].to_numpy().tobytes())
        for name in ("property", "value"):
            digest.update("\0".join(self.table[name].to_pylist()).encode() + b"\1")
        return digest.hexdigest()
