"""The fused ranker: the signals' dense scores select a shortlist, and the combiner reranks it from their features."""
