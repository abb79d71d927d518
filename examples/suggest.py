"""Train on two tables, suggest facts, and add the accepted ones: python suggest.py facts.csv things.csv"""

import sys

import kgc_ray

facts_path, entities_path = sys.argv[1:]
graph = kgc_ray.load_graph(facts_path, entities=entities_path)  # or a DataFrame, an Arrow table or a networkx graph
ranker = kgc_ray.train(graph, "runs/example")
print(f"Test Hits@10: {ranker.manifest.test.hits_at_10:.0%}")

suggestions = ranker.discover(20)
for fact in suggestions:
    print(f"{fact.probability:4.0%}  {fact.head_name} [{fact.relation_name}] {fact.tail_name}")
    for evidence in fact.evidence[:1]:
        print(f"      evidence: {evidence.text}")

accepted = [(fact.head, fact.relation, fact.tail) for fact in suggestions[:3]]  # replace with your review
ranker = kgc_ray.update("runs/example", accepted, "runs/example", force=True)
print(f"The model now knows {sum(fact.known for fact in ranker.score(accepted))} more facts.")
