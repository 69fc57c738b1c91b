"""Keeps each ModelAdapter loaded on the pods of its ModelServer."""
