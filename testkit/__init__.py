"""Harnesses that the tests and the benchmarks share."""
