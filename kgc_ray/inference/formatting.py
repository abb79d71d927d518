"""Converts facts and evidence from indices to the user's ids and names."""

from kgc_ray.graph.facts import Facts, format_time
from kgc_ray.graph.graph import Graph
from kgc_ray.inference.schemas import Evidence, NamedFact
from kgc_ray.scorer import EvidencePath


def format_evidence(graph: Graph, path: EvidencePath) -> Evidence:
    """Return `path` with the ids and names of `graph`, and as one line of text."""
    facts = format_named_facts(graph, path.facts)
    sentences = (
        f"{fact.head_name} [{fact.relation_name}] {fact.tail_name}" + (f" on {fact.time}" if fact.time else "")
        for fact in facts
    )
    return Evidence(signal=path.signal, text=path.text or "; ".join(sentences), facts=facts)


def format_named_facts(graph: Graph, facts: Facts) -> list[NamedFact]:
    """Return `facts` with the ids and names of `graph`, in order."""
    entities, relations = graph.entities, graph.relations
    return [
        NamedFact(
            head=entities.ids[head],
            relation=relations.ids[relation],
            tail=entities.ids[tail],
            time=format_time(time) or None,
            head_name=entities.names[head],
            relation_name=relations.names[relation],
            tail_name=entities.names[tail],
        )
        for head, relation, tail, time in facts.table.tolist()
    ]
