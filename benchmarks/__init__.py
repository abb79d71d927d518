"""Benchmarks of kgc-ray against baselines: python -m benchmarks NAME."""
