"""The real scheduler over simulated engines, in simulated time."""
