"""Filtered ranks and the metrics computed from them."""
