"""The logic of a graph's relations, learned from its facts or declared by its schema. `Graph.logic` returns it."""
