"""Derives a name and a type from the id of an entity or a relation."""

import re
from urllib.parse import unquote

_IRI = re.compile(r"<?(?:[a-z][a-z0-9+.-]*://|urn:)\S*[/#:]([^/#:\s>]+)[/#]?>?")
_PREFIXED = re.compile(r"[a-z][a-z0-9-]*:(?=[A-Za-z_][^:\s]*$)")  # ex:worksFor, but not GO:0008150 or db:42
_WORD_SEPARATORS = re.compile(r"(?:[_/\s]|::)+")
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])([A-Z])(?=[a-z])")
TYPED_ID = r"^(?P<type>[^:]+)::.+$"  # Gene::7157


def derive_name(id_: str) -> str:
    """Return `id_` as words: `_member_of` gives "member of", and `ex:worksFor` gives "works for"."""
    if id_.isalnum() and (id_.islower() or id_.isupper() or id_.isdigit()):  # most ids of a large graph
        return id_
    if id_.islower() and id_.replace("_", "").isalnum():  # entity_42, without the cost of the patterns
        return " ".join(id_.replace("_", " ").split())
    if iri := _IRI.fullmatch(id_):
        local_name = unquote(iri[1])
    else:
        local_name = _PREFIXED.sub("", id_, 1) if _PREFIXED.match(id_) else id_
    words = _WORD_SEPARATORS.sub(" ", local_name).strip()
    if " " in id_ or not words:
        return words or id_
    if words[0].islower():
        return _CAMEL_CASE_BOUNDARY.sub(lambda match: f" {match[1].lower()}", words)
    return _CAMEL_CASE_BOUNDARY.sub(r" \1", words) if local_name != id_ and " " not in words else words
