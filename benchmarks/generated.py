"""A synthetic graph of any size, with skewed degrees, names and learnable structure.

Each entity has a type and belongs to a community. A relation connects one type to another: usually within a community,
otherwise to one of a few popular communities. A name has one word for the type, one for the community and a random one.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

import kgc_ray

_TYPE_COUNT = 10  # entity types; an entity's type is its index modulo this
_COMMUNITY_SIZE = 200  # entities per community
_LOCAL_FRACTION = 0.7  # facts whose head and tail are in one community


def write_generated_graph(directory, entity_count, row_count, relation_count=237, test_row_count=0):
    """Write the graph as TSV files and return `directory`. Without `test_row_count`, all facts are in one file."""
    random = np.random.default_rng(0)
    community_count = entity_count // _COMMUNITY_SIZE
    entities_per_type = _COMMUNITY_SIZE // _TYPE_COUNT

    def sample_skewed(limit, exponent):
        """Return [row_count] integers below `limit`. A larger `exponent` favours small values more."""
        return (limit * random.random(row_count) ** exponent).astype(np.int64)

    relations = sample_skewed(relation_count, 3)
    head_types, tail_types = random.integers(_TYPE_COUNT, size=(2, relation_count))[:, relations]
    head_communities = sample_skewed(community_count, 1.5)
    is_local = random.random(row_count) < _LOCAL_FRACTION
    popular_communities = (sample_skewed(community_count, 8) + relations) % community_count
    tail_communities = np.where(is_local, head_communities, popular_communities)
    heads = head_communities * _COMMUNITY_SIZE + sample_skewed(entities_per_type, 1.5) * _TYPE_COUNT + head_types
    tails = tail_communities * _COMMUNITY_SIZE + sample_skewed(entities_per_type, 2) * _TYPE_COUNT + tail_types

    words = _load_words()

    def join_words(*word_indices):
        return pc.binary_join_element_wise(*(words.take(indices % len(words)) for indices in word_indices), " ")

    entities = np.arange(community_count * _COMMUNITY_SIZE)
    names = join_words(entities % _TYPE_COUNT, entities // _COMMUNITY_SIZE, random.integers(2**30, size=len(entities)))
    relation_names = join_words(relations + 20, relations + 500)
    facts = pa.table({"head": _format_ids(heads), "relation": relation_names, "tail": _format_ids(tails)})
    tables = {"entities": pa.table({"id": _format_ids(entities), "name": names})}
    if test_row_count:
        tables |= {"train": facts.slice(test_row_count), "test": facts.slice(0, test_row_count)}
    else:
        tables["facts"] = facts

    directory.mkdir(parents=True, exist_ok=True)
    options = csv.WriteOptions(delimiter="\t", quoting_style="none", quoting_header="none")
    for name, table in tables.items():
        csv.write_csv(table, directory / f"{name}.tsv", options)
    return directory


def _load_words():
    """Return the distinct words of over three letters in the descriptions of `places`."""
    descriptions = pa.array(kgc_ray.load_graph("places").entities.descriptions)
    words = pc.unique(pc.split_pattern_regex(pc.utf8_lower(descriptions), "[^a-z]+").flatten())
    return words.filter(pc.greater(pc.utf8_length(words), 3))


def _format_ids(entities):
    return pc.binary_join_element_wise("e", pa.array(entities).cast("string"), "")
