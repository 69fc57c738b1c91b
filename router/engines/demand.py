"""The demand for one backend on this replica, whether it was served or not."""


class Demand:
    """Running totals. A rate is the difference between two reads."""

    def __init__(self) -> None:
        self.request_count = 0.0
        self.prompt_tokens = 0.0
        self.squared_prompt_tokens = 0.0
        """The sum of each prompt's squared token count, for the variance of `prompt_tokens`."""
        self.open_request_count = 0
        """Requests that are queued for the backend or in flight on it."""

    def add(self, share: float, tokens: int) -> None:
        """Add `share` of a request with `tokens` prompt tokens. A negative `share` subtracts."""
        weighted_tokens = share * tokens
        self.request_count += share
        self.prompt_tokens += weighted_tokens
        self.squared_prompt_tokens += weighted_tokens * tokens
