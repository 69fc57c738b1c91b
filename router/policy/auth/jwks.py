"""The issuer's public keys, and their refresh.

They are fetched periodically, so that a withdrawn key stops working, and when a token names an
unknown key, so that a new key works at once. Any client can send such a token, so those fetches are
rate limited. A failed fetch keeps the current keys.
"""

import asyncio
import logging
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import jwt
import orjson
from cryptography.hazmat.primitives.asymmetric import rsa

from router.clock import Clock
from router.metrics.families import Counter

log = logging.getLogger(__name__)

RSA_ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512")
ALGORITHMS = (*RSA_ALGORITHMS, "ES256", "ES384", "ES512", "EdDSA")
_MAX_JWKS_BYTES = 1 << 20
_FETCH_TIMEOUT = 5.0


@dataclass(slots=True)
class SigningKey:
    id: str | None
    public_key: object
    algorithms: tuple[str, ...]  # Set by the key. A token only selects one of them.
    jwk: jwt.PyJWK = field(compare=False)
    is_withdrawn: bool = field(default=False, compare=False)
    """A later JWKS lacks it, so the tokens that it has verified are no longer valid."""


def parse_key_set(document: bytes) -> tuple[SigningKey, ...]:
    """Return the keys that can verify a signature. Skip symmetric, private and weak keys."""
    parsed = orjson.loads(document)
    entries = parsed.get("keys") if isinstance(parsed, dict) else None
    if not isinstance(entries, list):
        raise ValueError('the response is not a JWKS: it has no "keys" list')
    return tuple(key for entry in entries if (key := _parse_signing_key(entry)))


def _parse_signing_key(entry: Any) -> SigningKey | None:
    if not isinstance(entry, dict) or entry.get("use", "sig") != "sig" or "d" in entry:
        return None
    if entry.get("alg") not in (None, *ALGORITHMS):
        return None
    try:
        jwk = jwt.PyJWK(entry)
    except jwt.PyJWTError, KeyError, TypeError, ValueError:
        return None
    if jwk.algorithm_name not in ALGORITHMS:
        return None
    if isinstance(jwk.key, rsa.RSAPublicKey):
        if jwk.key.key_size < 2048:
            return None
        if not entry.get("alg"):
            return SigningKey(jwk.key_id, jwk.key, RSA_ALGORITHMS, jwk)
    return SigningKey(jwk.key_id, jwk.key, (jwk.algorithm_name,), jwk)


class KeySet:
    def __init__(
        self,
        uri: str,
        fetches: Counter,
        clock: Clock,
        *,
        max_age: float = 300.0,
        min_interval: float = 5.0,
    ) -> None:
        self.uri = uri
        self._clock = clock
        self._redacted_uri = uri.partition("?")[0]  # The query may hold a token.
        self.keys: tuple[SigningKey, ...] | None = None  # None until a fetch succeeds.
        self._fetches = fetches
        for result in ("success", "failure"):
            fetches[result,] += 0
        self._max_age = max_age
        self._min_interval = min_interval
        self._requested = asyncio.Event()
        self._current_fetch = self._next_fetch = asyncio.Event()
        """Each is set when that fetch ends. The next fetch is the first one not yet started."""

    async def wait_for_current_fetch(self) -> None:
        await self._current_fetch.wait()

    def request_fetch(self) -> None:
        self._requested.set()

    async def refresh_keys(self) -> None:
        """Wait for a fetch that starts after this call, which may take `min_interval`.

        Any client can exhaust the rate limit, so returning early would reject a new key's tokens.
        """
        self.request_fetch()
        await self._next_fetch.wait()

    async def run(self) -> None:
        next_on_demand_at = 0.0
        try:
            while True:
                self._requested.clear()
                self._current_fetch, self._next_fetch = self._next_fetch, asyncio.Event()
                fetched = await self._fetch_keys()
                self._current_fetch.set()
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._max_age if fetched else self._min_interval):
                        await self._requested.wait()
                        await asyncio.sleep(next_on_demand_at - self._clock())
                if self._requested.is_set():
                    next_on_demand_at = self._clock() + self._min_interval
        finally:
            self._current_fetch.set()
            self._next_fetch.set()

    async def _fetch_keys(self) -> bool:
        try:
            keys = parse_key_set(await self._download_jwks())
        except (aiohttp.ClientError, OSError, ValueError) as error:
            self._fetches["failure",] += 1
            # Some of aiohttp's errors quote the URL.
            cause = re.sub(r"\?\S+", "", str(error)) or "timed out"
            log.warning("cannot fetch the JWKS from %s: %s", self._redacted_uri, cause)
            return False
        self._fetches["success",] += 1
        if not keys:
            log.warning(
                "the JWKS at %s has no asymmetric signing key: no JWT is valid", self._redacted_uri
            )
        self._replace_keys(keys)
        return True

    def _replace_keys(self, keys: tuple[SigningKey, ...]) -> None:
        """Keep the objects of unchanged keys, in any order, since cached tokens refer to them."""
        current_keys = self.keys or ()
        for key in current_keys:
            key.is_withdrawn = key not in keys
        added = [key for key in keys if key not in current_keys]
        if self.keys is None or added or any(key.is_withdrawn for key in current_keys):
            self.keys = (*(key for key in current_keys if not key.is_withdrawn), *added)

    async def _download_jwks(self) -> bytes:
        timeout = aiohttp.ClientTimeout(total=_FETCH_TIMEOUT)
        async with (
            aiohttp.ClientSession(timeout=timeout) as session,
            session.get(self.uri, allow_redirects=False) as response,
        ):
            if response.status != 200:
                raise ValueError(f"the server returned status {response.status}")
            document = bytearray()
            async for chunk in response.content.iter_any():
                document += chunk
                if len(document) > _MAX_JWKS_BYTES:
                    raise ValueError("the response is larger than 1 MiB")
            return bytes(document)
