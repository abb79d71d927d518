"""The signals of the fused ranker, their base class and their registry."""
