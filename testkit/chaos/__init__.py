"""Sends traffic through two router replicas while engines, routers and the API server fail.

    python -m benchmarks.chaos [--requests 50000]

Some backend is always available, so every response must equal that of a healthy engine. Only a
stream that continuation does not cover may end early, and then with an error event.
"""
