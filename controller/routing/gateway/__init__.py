"""The Gateway API reconcilers: one module per kind, and their shared state."""
