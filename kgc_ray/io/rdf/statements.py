"""Collects the statements of an RDF file, and separates facts from schema statements, annotations and metadata."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyoxigraph as ox

from kgc_ray.io.options import MAX_CELL_BYTES
from kgc_ray.io.rdf import terms
from kgc_ray.io.rdf.syntax import INVALID_IRI_ROWS, convert_iri, parse_quads

_BATCH_SIZE = 2**16  # maximum statements held as Python objects
_LINK_SCHEMA = pa.schema(dict.fromkeys(("head", "relation", "tail"), pa.int32()))
_LITERAL_SCHEMA = pa.schema({"head": pa.int32(), "relation": pa.int32(), "value": pa.string(), "language": pa.string()})
_NODE_PREDICATES = {*terms.RESTRICTION_PREDICATES, *terms.NEGATIVE_ASSERTION_PREDICATES}
_INVALID_IRI = -1  # in place of an index

# Keys of `Rows.skipped_rows`.
SCHEMA_ROWS = "about the schema"
_BLANK_NODE_ROWS = "with a blank node"
_METADATA_ROWS = "annotations and metadata"


class _IriIndex(dict[str, int]):
    """Maps each IRI to the index of its id in `index_by_id`, or to `_INVALID_IRI`."""

    def __init__(self) -> None:
        self.index_by_id: dict[str, int] = {}

    def __missing__(self, iri: str) -> int:
        id_ = convert_iri(iri)
        self[iri] = _INVALID_IRI if id_ is None else self.index_by_id.setdefault(id_, len(self.index_by_id))
        return self[iri]


class _TableBuilder:
    """Accumulates tuples as an Arrow table with `schema`."""

    def __init__(self, schema: pa.Schema) -> None:
        self._schema = schema
        self._rows: list[tuple[int | str, ...]] = []
        self._tables = [schema.empty_table()]

    def append(self, *row: int | str) -> None:
        self._rows.append(row)
        if len(self._rows) == _BATCH_SIZE:
            self._flush_rows()

    def build_table(self) -> pa.Table:
        self._flush_rows()
        return pa.concat_tables(self._tables)

    def _flush_rows(self) -> None:
        if self._rows:
            self._tables.append(pa.table(list(zip(*self._rows, strict=True)), schema=self._schema))
            self._rows.clear()


class Statements:
    """The statements of the RDF file `path` about entities. A resource is an index in `ids`."""

    def __init__(self, path: Path) -> None:
        self.skipped_rows = Counter[str]()
        # `links` and `negatives` have head, relation and tail; `literals` has head, relation, value and language.
        self.ids, self.links, self.negatives, self.literals = self._collect_statements(path)
        self._skip_invalid_iris()
        self.is_class = self._find_instances(terms.CLASS_TYPES)
        self.is_property = self._find_instances(terms.PROPERTY_TYPES)
        self.is_excluded = np.zeros(len(self.ids), bool)  # not entities, unless a fact links them
        has_axiom_type = self.select_predicates([terms.TYPE]) & self.select("tail", self.find_ids(terms.AXIOM_BY_TYPE))
        self.axioms = self.links.filter(has_axiom_type | self.select_predicates(terms.AXIOM_BY_PREDICATE))
        self._resolve_label_nodes()
        self._skip_schema()
        self._skip_wikibase_metadata()
        self._skip_links(self.select("relation", self._find_annotation_predicates()), _METADATA_ROWS)
        self._skip_deprecated()
        is_builtin = self.match_ids(f"^(?:{terms.RDF}|{terms.RDFS}|{terms.OWL}|{terms.WIKIBASE})")
        self._skip_links(self.select_predicates([terms.TYPE]) & self.select("tail", is_builtin), SCHEMA_ROWS)

    def find_ids(self, ids: Iterable[str]) -> np.ndarray:
        """Return the mask of the resources among `ids`."""
        return np.asarray(pc.is_in(self.ids, pa.array(ids, pa.string())))

    def match_ids(self, pattern: str) -> np.ndarray:
        """Return the mask of the resources whose id contains the regular expression `pattern`."""
        return np.asarray(pc.match_substring_regex(self.ids, pattern))

    def make_mask(self, *columns: pa.ChunkedArray) -> np.ndarray:
        """Return the mask of the resources whose index is in any of `columns`."""
        mask = np.zeros(len(self.ids), bool)
        for column in columns:
            mask[column.to_numpy()] = True
        return mask

    def select(self, column: str, mask: np.ndarray, table: pa.Table | None = None) -> np.ndarray:
        """Return the mask of the rows of `table` (by default `links`) whose `column` is a resource in `mask`."""
        return np.asarray(mask[(self.links if table is None else table)[column].to_numpy()])

    def select_predicates(self, predicates: Iterable[str], table: pa.Table | None = None) -> np.ndarray:
        """Return the mask of the rows of `table` (by default `links`) whose relation is among `predicates`."""
        return self.select("relation", self.find_ids(predicates), table)

    def _collect_statements(self, path: Path) -> tuple[pa.Array, pa.Table, pa.Table, pa.Table]:
        indices = _IriIndex()
        links, negatives, literals = map(_TableBuilder, (_LINK_SCHEMA, _LINK_SCHEMA, _LITERAL_SCHEMA))
        nodes: dict[object, dict[str, int]] = defaultdict(dict)  # restrictions and negative assertions
        subclass_pairs = []
        for subject, predicate, value, _ in parse_quads(path, self.skipped_rows):
            iri = predicate.value
            if iri in _NODE_PREDICATES and isinstance(value, ox.NamedNode):
                nodes[subject][iri] = indices[value.value]
            elif not isinstance(subject, ox.NamedNode):
                self.skipped_rows[_BLANK_NODE_ROWS] += 1
            elif isinstance(value, ox.Literal):
                literals.append(
                    indices[subject.value], indices[iri], value.value, (value.language or "").partition("-")[0]
                )
            elif iri == terms.SUBCLASS:
                subclass_pairs.append((indices[subject.value], value))
            elif isinstance(value, ox.NamedNode):
                links.append(indices[subject.value], indices[iri], indices[value.value])
            else:
                self.skipped_rows[_BLANK_NODE_ROWS] += 1
        # OWL states (wheel, part of, car) as: wheel subClassOf [onProperty part of; someValuesFrom car].
        for head, superclass in subclass_pairs:
            if (node := nodes.get(superclass, {})).keys() >= set(terms.RESTRICTION_PREDICATES):
                links.append(head, *(node[iri] for iri in terms.RESTRICTION_PREDICATES))
            elif isinstance(superclass, ox.NamedNode):
                links.append(head, indices[terms.SUBCLASS], indices[superclass.value])
            else:
                self.skipped_rows[_BLANK_NODE_ROWS] += 1
        for node in nodes.values():
            if node.keys() >= set(terms.NEGATIVE_ASSERTION_PREDICATES):
                negatives.append(*(node[iri] for iri in terms.NEGATIVE_ASSERTION_PREDICATES))
        ids = pa.array(list(indices.index_by_id), pa.string())
        return ids, links.build_table(), negatives.build_table(), literals.build_table()

    def _skip_rows(self, table: pa.Table, is_skipped: np.ndarray, reason: str) -> pa.Table:
        if not is_skipped.any():
            return table
        self.skipped_rows[reason] += int(is_skipped.sum())
        return table.filter(~is_skipped)

    def _skip_links(self, is_skipped: np.ndarray, reason: str) -> None:
        self.links = self._skip_rows(self.links, is_skipped, reason)

    def _exclude_resources(self, mask: np.ndarray, reason: str) -> None:
        """Skip the links from and to the resources in `mask`. Their labels remain, since they may name a relation."""
        self.is_excluded |= mask
        is_type = self.select_predicates([terms.TYPE])
        self._skip_links(self.select("head", mask) | (self.select("tail", mask) & ~is_type), reason)

    def _find_instances(self, classes: Iterable[str]) -> np.ndarray:
        is_match = self.select_predicates([terms.TYPE]) & self.select("tail", self.find_ids(classes))
        return self.make_mask(self.links["head"].filter(is_match))

    def _skip_invalid_iris(self) -> None:
        def skip_rows(table: pa.Table) -> pa.Table:
            columns = [table[name].to_numpy() for name in _LINK_SCHEMA.names if name in table.column_names]
            return self._skip_rows(table, np.minimum.reduce(columns) == _INVALID_IRI, INVALID_IRI_ROWS)

        self.links, self.negatives, self.literals = map(skip_rows, (self.links, self.negatives, self.literals))
        is_long = np.asarray(pc.binary_length(self.literals["value"])) > MAX_CELL_BYTES
        self.literals = self._skip_rows(self.literals, is_long, f"literals over {MAX_CELL_BYTES:,} bytes")

    def _resolve_label_nodes(self) -> None:
        """Turn each link to a SKOS-XL label, a resource with a literal form, into a literal."""
        is_form = self.select_predicates([terms.LITERAL_FORM], self.literals)
        if not is_form.any():
            return
        forms, self.literals = self.literals.filter(is_form), self.literals.filter(~is_form)
        is_label = self.make_mask(forms["head"])
        links = self.links.filter(self.select("tail", is_label))
        forms = forms.take(pc.index_in(links["tail"], forms["head"]))
        columns = [links["head"], links["relation"], forms["value"], forms["language"]]
        self.literals = pa.concat_tables([self.literals, pa.table(columns, schema=_LITERAL_SCHEMA)])
        self._exclude_resources(is_label, _METADATA_ROWS)

    def _skip_schema(self) -> None:
        is_object_property = self._find_instances([terms.OBJECT_PROPERTY])
        is_annotation = self._find_instances([terms.ANNOTATION_PROPERTY]) & ~is_object_property
        # A file may declare a predicate of RDFS or SKOS as an annotation property only because it does not import them.
        is_standard = self.match_ids(
            f"^(?:{terms.RDF}|{terms.RDFS}subClassOf|{terms.SKOS}(?:broader|narrower|related))"
        )
        is_annotation &= ~is_standard
        is_metadata = self._find_instances(terms.METADATA_TYPES) & ~is_object_property
        is_metadata |= self.make_mask(self.links["head"].filter(self.select_predicates([terms.REIFIED_SUBJECT])))
        # A licence or an author is not an entity merely because it has a label.
        is_about_file = self.select("head", self._find_instances([terms.ONTOLOGY]))
        annotation_values = self.links["tail"].filter(self.select("relation", is_annotation) | is_about_file)
        self.is_excluded |= self.make_mask(annotation_values) & ~self.is_class
        self._exclude_resources(is_metadata, SCHEMA_ROWS)
        is_schema_predicate = self.find_ids(terms.SCHEMA_PREDICATES) | self.match_ids(f"^{terms.SHACL}")
        self._skip_links(self.select("relation", is_schema_predicate), SCHEMA_ROWS)
        self._skip_links(self.select("tail", self.match_ids(terms.PAGE_REVISION_PATTERN)), _METADATA_ROWS)
        self._skip_links(self.select("relation", is_annotation), _METADATA_ROWS)

    def _find_annotation_predicates(self) -> np.ndarray:
        """Return the mask of the standard annotation properties, and of provenance that mostly describes the schema."""
        provenance = self.links.filter(self.select_predicates(terms.PROVENANCE_PREDICATES))
        is_about_term = self.select("head", self.is_class | self.is_property, provenance)
        margins = np.bincount(provenance["relation"].to_numpy(), np.where(is_about_term, 1, -1), len(self.ids))
        return self.find_ids(terms.ANNOTATION_PREDICATES) | self.match_ids(terms.ANNOTATION_PATTERN) | (margins > 0)

    def _skip_deprecated(self) -> None:
        is_flag = self.select_predicates([terms.DEPRECATED], self.literals)
        flags, self.literals = self.literals.filter(is_flag), self._skip_rows(self.literals, is_flag, SCHEMA_ROWS)
        is_flagged = self.make_mask(flags["head"].filter(pc.is_in(flags["value"], pa.array(["true", "1"]))))
        self._exclude_resources(is_flagged | self._find_instances(terms.DEPRECATED_TYPES), "about a deprecated term")

    def _skip_wikibase_metadata(self) -> None:
        """In a Wikibase dump, skip what is not a direct statement, and turn links to other sites into literals."""
        is_direct, is_builtin = self.match_ids(terms.WIKIBASE_DIRECT_PATTERN), self.match_ids(f"^{terms.WIKIBASE}")
        if not is_direct.any():
            return
        is_metadata = self.match_ids(terms.WIKIBASE_METADATA_PATTERN)
        if is_builtin.any():  # sitelinks and redirects
            is_metadata |= self.make_mask(
                self.links["head"].filter(self.select_predicates([terms.ABOUT, terms.SAME_AS]))
            )
        self._exclude_resources(is_metadata, _METADATA_ROWS)
        is_indirect = is_builtin | self.match_ids(terms.WIKIBASE_INDIRECT_PATTERN)
        self._skip_links(self.select("relation", is_indirect) | self.select("tail", is_indirect), _METADATA_ROWS)
        self.literals = self._skip_rows(
            self.literals, self.select("relation", is_indirect, self.literals), _METADATA_ROWS
        )
        self._skip_links(self.select("tail", self.match_ids(terms.SKOLEM_PATTERN)), _BLANK_NODE_ROWS)
        is_entity = self.match_ids(terms.WIKIBASE_ENTITY_PATTERN)
        is_url = self.select("relation", is_direct) & self.select("head", is_entity) & ~self.select("tail", is_entity)
        urls, self.links = self.links.filter(is_url), self.links.filter(~is_url)
        columns = [urls["head"], urls["relation"], self.ids.take(urls["tail"]), pa.repeat("", len(urls))]
        self.literals = pa.concat_tables([self.literals, pa.table(columns, schema=_LITERAL_SCHEMA)])
