"""Chooses the head, relation, tail and time columns of a fact table, and checks the choice against the values."""
