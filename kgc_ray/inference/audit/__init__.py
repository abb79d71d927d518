"""Finds wrong facts and duplicate entities, and represents the corrections that a reviewer confirms."""
