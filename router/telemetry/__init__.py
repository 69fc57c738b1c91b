"""Request metrics, the access log and tracing."""
