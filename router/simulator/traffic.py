"""Generates chat traffic for the demo's debug page and metrics.

The conversations grow and share system prompts, so they exercise cache-aware routing.
"""

import asyncio
import math
import random
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import aiohttp

_USER_COUNT = 24
_TOPICS = ("billing", "shipping", "travel", "databases")
_LOAD_PERIOD_SECONDS = 90


class TrafficProfile(NamedTuple):
    """The model and headers of a share of the conversations, proportional to `weight`."""

    model: str
    headers: dict[str, str]
    weight: float


async def generate_traffic(url: str, profiles: Sequence[TrafficProfile]) -> None:
    # The demo connects to itself, so certificate verification is unnecessary.
    connector = aiohttp.TCPConnector(ssl=False)
    async with aiohttp.ClientSession(url, connector=connector) as session:
        await asyncio.gather(*(_simulate_user(session, profiles) for _ in range(_USER_COUNT)))


async def _simulate_user(
    session: aiohttp.ClientSession, profiles: Sequence[TrafficProfile]
) -> None:
    while True:
        [profile] = random.choices(profiles, [profile.weight for profile in profiles])
        topic = random.choice(_TOPICS)
        messages = [{"role": "system", "content": f"You answer questions on {topic}. " * 80}]
        for _ in range(random.randint(2, 8)):
            max_think_seconds = 2 + math.sin(2 * math.pi * time.monotonic() / _LOAD_PERIOD_SECONDS)
            await asyncio.sleep(random.uniform(0, max_think_seconds))
            question = f"Case {random.getrandbits(32)} is about {topic}. " * random.randint(5, 90)
            messages.append({"role": "user", "content": question})
            body = {"model": profile.model, "messages": messages, "stream": True}
            body["max_tokens"] = random.randint(10, 80)
            with suppress(aiohttp.ClientError):  # The router is shutting down.
                path = "/v1/chat/completions"
                async with session.post(path, json=body, headers=profile.headers) as response:
                    await response.read()
            messages.append({"role": "assistant", "content": "Noted."})
