"""Each engine's state, and the sources that update it."""
