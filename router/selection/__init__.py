"""Applies the scheduler to a request: its candidates, its session, and the attempt that results."""
