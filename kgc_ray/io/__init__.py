"""Readers, writers and benchmark downloads."""
