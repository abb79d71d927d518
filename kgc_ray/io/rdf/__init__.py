"""Reads and writes RDF."""
