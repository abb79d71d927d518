"""Build the bundled `places` graph from WordNet 3.0's noun.location synsets.

Usage: python scripts/build_places.py /usr/share/wordnet kgc_ray/io/places   (Debian's wordnet-base has WordNet)
"""

import gzip
import sys
from itertools import takewhile
from pathlib import Path

import pyarrow as pa

import kgc_ray
from kgc_ray.io.tables import TRIPLE_COLUMNS

NOUN_LOCATION = "15"  # the lexicographer file number of noun.location
RELATIONS = {"@i": "instance_of", "@": "kind_of", "#p": "part_of", "#m": "member_of"}  # by pointer symbol


def read_synsets(lines: list[str]) -> tuple[dict[str, tuple[str, str]], list[tuple[str, str, str]]]:
    """Parse the lines of data.noun. Return (name, gloss) by synset offset, and the facts between those synsets."""
    texts = {}
    facts = []
    for line in lines:
        record, _, gloss = line.partition(" | ")
        fields = record.split()
        if line.startswith(" ") or fields[1] != NOUN_LOCATION:
            continue
        offset = fields[0]
        name = fields[4].replace("_", " ")
        texts[offset] = (name, gloss.strip())
        pointers = fields[5 + 2 * int(fields[3], 16) :]
        for symbol, target, part_of_speech in zip(pointers[::4], pointers[1::4], pointers[2::4], strict=True):
            if symbol in RELATIONS and part_of_speech == "n":
                facts.append((offset, RELATIONS[symbol], target))
    return texts, [fact for fact in facts if fact[2] in texts]


def write_gzipped_tsv(path: Path, rows: list[tuple[str, ...]]) -> None:
    """Write `rows` with a fixed timestamp, so that the file is reproducible."""
    text = "".join("\t".join(row) + "\n" for row in rows)
    path.write_bytes(gzip.compress(text.encode(), mtime=0))


def main(wordnet_directory: Path, output_directory: Path) -> None:
    """Write the entities, the three splits and WordNet's licence."""
    lines = (wordnet_directory / "data.noun").read_text().splitlines()
    texts, facts = read_synsets(lines)
    graph = kgc_ray.load_graph(pa.table(list(zip(*facts, strict=True)), names=TRIPLE_COLUMNS))
    entities = graph.entities.ids
    relations = graph.relations.ids

    output_directory.mkdir(exist_ok=True)
    write_gzipped_tsv(output_directory / "entities.tsv.gz", [(offset, *text) for offset, text in texts.items()])
    for split, split_facts in graph.splits.items():
        write_gzipped_tsv(
            output_directory / f"{split}.tsv.gz",
            [(entities[head], relations[relation], entities[tail]) for head, relation, tail, _ in split_facts.table],
        )
    licence = (line[4:].strip() for line in takewhile(lambda line: line.startswith(" "), lines))
    (output_directory / "LICENSE").write_text("\n".join(licence) + "\n")
    print(f"{len(texts):,} entities and {len(facts):,} facts in {output_directory}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
