"""Continues an interrupted stream on another engine, by appending its output to the prompt."""
