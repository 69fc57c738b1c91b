"""Request policies: authentication, rate limits, queueing and session affinity."""
