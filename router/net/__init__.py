"""Network I/O: the HTTP server for clients, the HTTP client for engines, and Valkey."""
