"""Prefill/decode: one request served by two engines, of which the client sees the second."""
