"""Benchmarks, each run as `python -m benchmarks.NAME`. All traffic stays on loopback."""
