"""The HTTP server for clients: connections, request bodies and responses."""
