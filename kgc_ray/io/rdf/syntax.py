"""Parses and serializes the RDF syntaxes with pyoxigraph, which never fetches a context or an import."""

import io
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import pyarrow as pa
import pyoxigraph as ox

from kgc_ray.errors import InputError
from kgc_ray.io.delimited import read_bytes, read_prefix
from kgc_ray.io.names import derive_name
from kgc_ray.io.options import MAX_STREAMED_BYTES
from kgc_ray.io.records import check_json_memory

KGC_IRI_PREFIX = "urn:kgc:"  # makes an IRI of an id that is not one
INVALID_IRI_ROWS = "with an invalid IRI"  # a key of `Rows.skipped_rows`
_MAX_RDF_BYTES = MAX_STREAMED_BYTES // 4  # decompressed size of an RDF file
_JSON_LD_BYTES_PER_VALUE = 1_200  # memory of one value; the parser buffers them all, and aborts if memory runs out
_FORMATS = {
    **dict.fromkeys((".nt", ".ttl", ".n3"), ox.RdfFormat.TURTLE),
    **dict.fromkeys((".jsonld", ".json"), ox.RdfFormat.JSON_LD),
    ".xml": ox.RdfFormat.RDF_XML,
    ".nq": ox.RdfFormat.N_QUADS,
    ".trig": ox.RdfFormat.TRIG,
}
_GENERIC_SUFFIXES = (".rdf", ".owl")  # ontology editors save any syntax under these
# The first match with the start of such a file decides. Without one, the file is Turtle.
_FORMAT_PATTERNS = {
    rb"<(?:[?!]|[\w:.-]+\s)": ox.RdfFormat.RDF_XML,  # an IRI in angle brackets has no whitespace
    rb"\{|\[\s*\{": ox.RdfFormat.JSON_LD,
}
_UNSUPPORTED_SYNTAX_PATTERNS = {
    "OWL/XML": rb"(?s)(?:<[?!][^>]*>\s*)*<Ontology\s",
    "OWL functional syntax": rb"(?:#.*+\s++)*+(?:Prefix|Ontology)\s*\(",
    "OWL Manchester syntax": rb"(?:#.*+\s++)*+(?:Prefix|Ontology):\s",
}
# An id with one of these schemes belongs to an existing dataset, which has its labels.
_REGISTERED_SCHEME = re.compile(r"(?i)[a-z][a-z0-9+.-]*://|(?:ark|did|doi|geo|hdl|info|isbn|mailto|tag|tel|urn):")
_NOT_AN_IRI = re.compile(rf"{KGC_IRI_PREFIX}|[^:]+::")  # valid as IRIs: an escaped id, and Gene::7157
_LABEL = ox.NamedNode("http://www.w3.org/2000/01/rdf-schema#label")


def parse_quads(path: Path, skipped_rows: Counter[str]) -> Iterator[ox.Quad]:
    """Yield the statements of the RDF file `path`. IRIs are not validated: `convert_iri` does that.

    In a file with a statement on each line, a line with an invalid escape in an IRI is counted in `skipped_rows`.
    """
    rdf_format = _detect_format(path)
    if rdf_format == ox.RdfFormat.JSON_LD:
        check_json_memory(path, _JSON_LD_BYTES_PER_VALUE, "Export the graph as Turtle or N-Triples.")
    stream = io.BufferedReader(_BlockStream(read_bytes(path, _MAX_RDF_BYTES)))
    quads = ox.parse(stream, rdf_format, base_iri=f"{KGC_IRI_PREFIX}/", lenient=True)
    is_line_based, skipped_line = bool({".nt", ".nq"} & set(map(str.lower, path.suffixes))), -1
    while True:
        try:
            yield from quads  # the parser resumes after an error
            return
        except SyntaxError as error:
            if error.lineno != skipped_line:
                if not (is_line_based and "escape" in error.msg):
                    raise _convert_syntax_error(path, rdf_format, error) from None
                skipped_rows[INVALID_IRI_ROWS] += 1
                skipped_line = error.lineno or -1


def _convert_syntax_error(path: Path, rdf_format: ox.RdfFormat, error: SyntaxError) -> InputError:
    if "remote context" in error.msg:
        return InputError(
            f"{path}: a JSON-LD @context or @import refers to another document, which kgc never fetches. "
            "Replace that address with the document's @context object, or export the graph as Turtle."
        )
    location = f"{path}, line {error.lineno}" if error.lineno else str(path)
    return InputError(f"{location}: this is not valid {rdf_format.name} ({error.msg}). Fix it, or export it again.")


def _detect_format(path: Path) -> ox.RdfFormat:
    suffixes = map(str.lower, reversed(path.suffixes))
    suffix = next((suffix for suffix in suffixes if suffix in (*_FORMATS, *_GENERIC_SUFFIXES)), ".nt")
    if suffix in _FORMATS:
        return _FORMATS[suffix]
    prefix = read_prefix(path)
    for syntax, pattern in _UNSUPPORTED_SYNTAX_PATTERNS.items():
        if re.match(pattern, prefix):
            raise InputError(f"{path} is in {syntax}, which is not RDF. Save the ontology as Turtle or RDF/XML.")
    matches = (rdf_format for pattern, rdf_format in _FORMAT_PATTERNS.items() if re.match(pattern, prefix))
    return next(matches, ox.RdfFormat.TURTLE)


class _BlockStream(io.RawIOBase):
    """A binary stream over `blocks`, without a leading UTF-8 byte-order mark."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._block = io.BytesIO(next(blocks, b"").removeprefix(b"\xef\xbb\xbf"))

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if byte_count := self._block.readinto(buffer):
            return byte_count
        self._block = io.BytesIO(next(self._blocks, b""))
        return self._block.readinto(buffer)


def convert_iri(iri: str) -> str | None:
    """Return the id that `iri` stands for, or None if it is not a valid IRI."""
    if not _is_valid_iri(iri):
        return None
    return unquote(iri.removeprefix(KGC_IRI_PREFIX).lstrip("/")) if iri.startswith(KGC_IRI_PREFIX) else iri


def _is_valid_iri(text: str) -> bool:
    try:
        ox.NamedNode(text)
    except ValueError:
        return False
    return True


def write_triples(path: Path, facts: pa.Table) -> None:
    """Write the table `facts` (head, relation, tail, and optional `*_name` columns) to `path`, a .ttl or .nt file.

    An id that is an IRI is written unchanged, and any other gets `KGC_IRI_PREFIX`. A name becomes an `rdfs:label`,
    unless the id is an IRI that has a registered scheme or that the name was derived from.
    """
    triples, labels = [], {}
    for row in facts.to_pylist():
        nodes = {column: _make_node(row[column]) for column in ("head", "relation", "tail")}
        triples.append(ox.Triple(*nodes.values()))
        for column, node in nodes.items():
            id_, name = row[column], row.get(f"{column}_name")
            if name and (node.value != id_ or not (_REGISTERED_SCHEME.match(id_) or name == derive_name(id_))):
                labels[node] = ox.Triple(node, _LABEL, ox.Literal(name))
    rdf_format = ox.RdfFormat.TURTLE if path.suffix.lower() == ".ttl" else ox.RdfFormat.N_TRIPLES
    ox.serialize([*triples, *labels.values()], path, rdf_format)


def _make_node(id_: str) -> ox.NamedNode:
    is_iri = not _NOT_AN_IRI.match(id_) and _is_valid_iri(id_)
    return ox.NamedNode(id_ if is_iri else KGC_IRI_PREFIX + quote(id_, safe=""))
