"""The data plane: it routes each request to an engine, and relays the response."""
