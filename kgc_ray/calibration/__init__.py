"""Calibration: maps scores to probabilities, with parameters fitted on validation facts."""
