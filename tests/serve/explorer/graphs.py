"""Extends a trained model's graph with the structures that the explorer treats specially."""

import kgc_ray
from tests.helpers import write_tsv

SCRIPT, IMAGE = "<script>window.ran = 1</script>", '<img src=x onerror="window.ran = 1">'
MARKUP_ID = "a&b=#/?"
DAY = "2014-06-15"
MEMBER_COUNT = 70  # facts of the entity Hub
CHAIN_LENGTH = 24  # entities that the transitive relation `precedes` orders


def build_extended_model(source, directory):
    """Write the model at `source` to `directory`/model with more facts, which are dated if its own are."""
    members = [f"member{index:02}" for index in range(MEMBER_COUNT)]
    facts = [(member, "joins", "Hub") for member in members]
    for first, second in zip(members[:20], members[20:40], strict=True):
        facts += [(first, "knows", second), (second, "knows", first)]
    # Every pair is a fact, but for (step00, step02), which transitivity implies.
    steps = [f"step{index:02}" for index in range(CHAIN_LENGTH)]
    facts += [(first, "precedes", second) for first in steps for second in steps if first < second]
    facts.remove(("step00", "precedes", "step02"))
    facts += [(MARKUP_ID, IMAGE, "Hub"), ("twin1", "visited", "Hub"), ("twin2", "visited", "member00")]
    entities = [
        (MARKUP_ID, SCRIPT, IMAGE),
        ("twin1", "Springfield", "a city in Illinois"),
        ("twin2", "Springfield", "a city in Oregon"),
    ]
    properties = [("id", "property", "value"), ("Hub", "founded", "1905"), ("Hub", "motto", IMAGE)]
    time = get_time(source)
    kgc_ray.update(
        source,
        [(*fact, time) if time else fact for fact in facts],
        directory / "model",
        entities=write_tsv(directory / "entities.tsv", entities),
        properties=write_tsv(directory / "properties.tsv", properties),
    )
    return directory / "model"


def get_time(model):
    """Return `DAY` if the graph of the model at `model` has dates, and otherwise None."""
    return DAY if kgc_ray.load_model(model).graph.full_graph.is_temporal else None
