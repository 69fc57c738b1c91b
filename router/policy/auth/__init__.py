"""Authentication by API key or JWT, before the request body is read."""
