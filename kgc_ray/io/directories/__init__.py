"""Reads a directory: its splits, its companion files, and the layouts of published benchmarks."""
