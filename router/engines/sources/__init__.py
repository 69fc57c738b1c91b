"""Polls, probes and other replicas. Each only writes to an Engine."""
