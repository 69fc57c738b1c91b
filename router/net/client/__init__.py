"""A minimal HTTP/1.1 client for engines and providers, optimized for CPU time per chunk."""
