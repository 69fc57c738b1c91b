"""Compares the latency of routing policies on simulated engines."""
