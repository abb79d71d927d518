"""The test of whether a rule holds in a graph that lacks up to a third of its facts."""

import math

# Minimum fraction of a rule's instances whose conclusion is a fact. A true rule has at least 2/3 in expectation.
MIN_CONFIDENCE = 0.55
# The fraction that the confidence must exceed significantly, and the required number of standard errors.
_NULL_CONFIDENCE = 0.5
_MIN_Z_SCORE = 2.0


def is_rule_supported(confidence: float, instance_count: float) -> bool:
    """Return whether a rule with `confidence` on `instance_count` independent instances is taken to hold."""
    z_score = (confidence - _NULL_CONFIDENCE) * math.sqrt(instance_count / (_NULL_CONFIDENCE * (1 - _NULL_CONFIDENCE)))
    return confidence >= MIN_CONFIDENCE and z_score >= _MIN_Z_SCORE
