"""Vocabularies, facts, adjacency indexes, traversal and splits."""
