"""Merges the tables of one or more files into `GraphTables`, with one id for each entity."""

from kgc_ray.io.merge_tables.edges import UNDECIDED_ROWS
from kgc_ray.io.merge_tables.graph_tables import GraphTables
from kgc_ray.io.merge_tables.merger import merge_tables
from kgc_ray.io.merge_tables.text import merge_end_names, merge_text

__all__ = ["UNDECIDED_ROWS", "GraphTables", "merge_end_names", "merge_tables", "merge_text"]
