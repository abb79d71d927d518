"""The properties of a graph's entities as arrays. Each has a last, empty row, which `NEW_ENTITY` indexes."""

import re
from functools import cached_property, lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array, eye_array
from scipy.spatial import KDTree

from kgc_ray.graph.vocabulary import Vocabulary
from kgc_ray.io.property_values import MISSING_VALUES

_EARTH_DIAMETER_KM = 12_742
_NEAREST_PEER_COUNT = 16  # bounds the peers of an entity by location
_NUMBER_GROUP_COUNT = 32  # bounds the quantile ranges whose entities are peers by a number or a date
_MAX_CACHED_ROWS = 2**24  # columns × entities in the cache of one kind of array
_MIN_CACHED_COLUMNS = 32  # takes precedence over `_MAX_CACHED_ROWS`
_COORDINATE_SUFFIX = re.compile(r"(?i)(latitude|longitude|lat|long|lon|lng)[^a-z]*$")


class PropertyColumns:
    """Builds each array on first use, in LRU caches. A property that the vocabulary lacks has no values."""

    def __init__(self, entities: Vocabulary) -> None:
        table = entities.properties.table
        table = table.filter(pc.invert(pc.is_in(pc.ascii_lower(table["value"]), MISSING_VALUES)))
        self.row_count = len(entities) + 1
        self.entity_indices = table["entity"].to_numpy()
        self._numbers = table["number"].to_numpy()
        encoded_values = table["value"].combine_chunks().dictionary_encode()
        self.distinct_values: pa.Array = encoded_values.dictionary
        self.value_codes = encoded_values.indices.to_numpy()  # [values]: indices in `distinct_values`
        runs = pc.run_end_encode(table["property"].combine_chunks())
        bounds = [0, *runs.run_ends.to_pylist()]
        # The slice of each property in the arrays of values.
        self.rows = {name: slice(*bounds[index : index + 2]) for index, name in enumerate(runs.values.to_pylist())}
        self._stored_kinds = {name: table["kind"][rows.start].as_py() for name, rows in self.rows.items()}
        cache = lru_cache(max(_MAX_CACHED_ROWS // self.row_count, _MIN_CACHED_COLUMNS))
        self.get_numbers = cache(self._compute_numbers)
        self.get_points = cache(self._compute_points)
        self.get_members = cache(self._compute_members)
        self.get_peer_factors = cache(self._compute_peer_factors)

    @cached_property
    def locations(self) -> dict[str, tuple[str, str]]:
        """The names of the latitude and the longitude of each location, by the location's name."""
        latitudes, longitudes = (
            [name for name, kind in self._stored_kinds.items() if kind == axis] for axis in ("latitude", "longitude")
        )
        return {
            f"{latitude}/{longitude}": (latitude, longitude)
            for latitude in latitudes
            for longitude in longitudes
            if len(latitudes) == len(longitudes) == 1
            or _COORDINATE_SUFFIX.sub("", latitude) == _COORDINATE_SUFFIX.sub("", longitude)
        }

    @cached_property
    def kinds(self) -> dict[str, str]:
        """By name, each column's kind: location, number, date or category. Text is no column."""
        coordinates = {name for pair in self.locations.values() for name in pair}
        return dict.fromkeys(self.locations, "location") | {
            name: kind if kind in ("date", "category") else "number"
            for name, kind in self._stored_kinds.items()
            if kind != "text" and name not in coordinates
        }

    def get_property_names(self, name: str) -> tuple[str, ...]:
        """Return the properties that make up the column `name`."""
        return self.locations.get(name, (name,))

    def get_holders(self, name: str) -> np.ndarray:
        """Return the entity index of each value of the column `name`, in ascending order."""
        return self.entity_indices[self._get_rows(self.get_property_names(name)[0])]

    def list_values(self, name: str, entity: int) -> list[str]:
        """Return the values of the property `name` of the entity index `entity`, as in the input."""
        start, stop = np.searchsorted(self.get_holders(name), [entity, entity + 1])
        return list(self.distinct_values.take(self.value_codes[self._get_rows(name)][start:stop]).to_pylist())

    def _compute_numbers(self, name: str) -> np.ndarray:
        """Return [rows]: the mean of each entity's numbers or day ordinals of the property `name`, or NaN."""
        numbers = self._numbers[self._get_rows(name)]
        holders = self.get_holders(name)[np.isfinite(numbers)]
        counts = np.bincount(holders, minlength=self.row_count)
        sums = np.bincount(holders, numbers[np.isfinite(numbers)] / counts[holders], self.row_count)
        return np.where((counts > 0) & np.isfinite(sums), sums, np.nan)

    def _compute_points(self, name: str) -> np.ndarray:
        """Return [rows, 3]: each entity's location `name` on the unit sphere, or NaN."""
        latitudes, longitudes = (np.radians(self.get_numbers(axis)) for axis in self.locations.get(name, ("", "")))
        radii = np.cos(latitudes)
        axes = [radii * np.cos(longitudes), radii * np.sin(longitudes), np.sin(latitudes)]
        return np.stack(axes, axis=1)

    def _compute_members(self, name: str) -> csr_array:
        """Return [rows, distinct values]: 1 where an entity has that value of the property `name`."""
        shape = (self.row_count, len(self.distinct_values))
        codes = self.value_codes[self._get_rows(name)]
        return build_indicator_matrix(self.get_holders(name), codes, shape)

    def _compute_peer_factors(self, name: str) -> tuple[csr_array, csr_array]:
        """Return two [rows, groups] matrices whose product `first @ second.T` marks each entity's peers by `name`.

        Peers are the nearest entities by a location, and otherwise those with the same category or a similar number.
        """
        kind = self.kinds.get(name)
        if kind == "location":
            return self._find_nearest(name), eye_array(self.row_count, dtype=np.float32, format="csr")
        groups = self._group_numbers(name) if kind in ("number", "date") else self.get_members(name)
        return groups, groups

    def _get_rows(self, name: str) -> slice:
        return self.rows.get(name, slice(0))

    def _find_nearest(self, name: str) -> csr_array:
        points = self.get_points(name)
        holders = np.flatnonzero(np.isfinite(points).all(axis=1))
        nearest = np.zeros((0, 0), int)
        if len(holders):
            ranks = np.arange(min(_NEAREST_PEER_COUNT + 1, len(holders))) + 1  # the entity itself is among them
            nearest = holders[KDTree(points[holders]).query(points[holders], ranks)[1]]
        return build_indicator_matrix(np.repeat(holders, nearest.shape[1]), nearest.ravel(), (self.row_count,) * 2)

    def _group_numbers(self, name: str) -> csr_array:
        numbers = self.get_numbers(name)
        holders = np.flatnonzero(np.isfinite(numbers))
        ranks = np.searchsorted(np.sort(numbers[holders]), numbers[holders])
        groups = ranks * _NUMBER_GROUP_COUNT // max(len(holders), 1)
        return build_indicator_matrix(holders, groups, (self.row_count, _NUMBER_GROUP_COUNT))


def convert_to_kilometres(cosines: np.ndarray) -> np.ndarray:
    """Return the great-circle distances between points of `get_points` whose inner products are `cosines`."""
    return np.asarray(_EARTH_DIAMETER_KM * np.arcsin(np.sqrt(((1 - cosines) / 2).clip(0, 1))))


def build_indicator_matrix(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> csr_array:
    """Return a float32 matrix of `shape` with 1 at each (row, column), even at one that is given twice."""
    return csr_array((np.ones(len(rows), bool), (rows, columns)), shape).astype(np.float32)
