"""The read-only debug port: the router's status, and dry runs of requests."""
