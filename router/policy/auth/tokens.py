"""JWTs, verified against the issuer's keys.

A client sends the same token many times, and a signature check is a large share of a request's CPU
time. So a verified token is cached until it expires or its key is withdrawn.
"""

import time
from collections.abc import Mapping
from typing import Any

import jwt

from router.policy.auth.config import AuthConfig, Claims
from router.policy.auth.jwks import ALGORITHMS, KeySet, SigningKey
from router.policy.auth.token_cache import TokenCache, VerifiedToken
from router.protocol.identity import PRIORITIES, Identity, InvalidCredentialError

_MAX_CACHED_TOKENS = 20_000
_CLOCK_SKEW = 60  # Leeway for nbf and iat, so that a new token works. exp has none.

_ERROR_MESSAGES: dict[type[Exception], str] = {
    jwt.ExpiredSignatureError: "the token has expired",
    jwt.ImmatureSignatureError: "the token is not valid yet",
    jwt.InvalidIssuerError: "the token comes from another issuer",
    jwt.InvalidAudienceError: "the token is meant for another audience",
}


class KeysUnavailableError(Exception):
    """The JWKS has never been fetched, so no token can be verified."""


class TokenVerifier:
    def __init__(self, config: AuthConfig, key_set: KeySet) -> None:
        self._config = config
        self._claims = config.claims or Claims()
        self._key_set = key_set
        self._cache = TokenCache(_MAX_CACHED_TOKENS)

    async def verify_token(self, token: str, digest: bytes) -> Identity:
        verified = self._cache.get(digest)
        if verified is None or verified.key.is_withdrawn:
            verified = await self._verify_signature(token, may_wait=verified is None)
            self._cache.put(digest, verified)
        if time.time() >= verified.expires_at:
            raise InvalidCredentialError(_ERROR_MESSAGES[jwt.ExpiredSignatureError])
        return verified.identity

    async def _verify_signature(self, token: str, *, may_wait: bool) -> VerifiedToken:
        """`may_wait` is false if the key that signed the token is known to be withdrawn."""
        try:
            header = jwt.get_unverified_header(token)
        except jwt.PyJWTError, ValueError:
            raise InvalidCredentialError("the credential is not a known key or a JWT") from None
        if header.get("alg") not in ALGORITHMS:
            raise InvalidCredentialError("the token is not signed with an asymmetric algorithm")
        if self._config.is_audience_missing:
            raise InvalidCredentialError("the router accepts no token until auth.audiences is set")
        key_set, tried_keys = self._key_set, self._key_set.keys
        verified = self._decode_token(token, header)
        # Some issuers rotate a key under its old id, so a bad signature also triggers a fetch.
        for wait in (key_set.wait_for_current_fetch, key_set.refresh_keys) if may_wait else ():
            if verified is None:
                await wait()
                if key_set.keys is None:
                    raise KeysUnavailableError
                if key_set.keys is not tried_keys:
                    verified, tried_keys = self._decode_token(token, header), key_set.keys
        if verified is None:
            if not may_wait:
                key_set.request_fetch()  # A cache in front of the issuer may have been out of date.
            raise InvalidCredentialError("the token is not signed by any of the issuer's keys")
        return verified

    def _decode_token(self, token: str, header: Mapping[str, Any]) -> VerifiedToken | None:
        """Return None if no known key verifies the signature."""
        for key in self._key_set.keys or ():
            has_matching_id = key.id is None or header.get("kid") in (None, key.id)
            if has_matching_id and header["alg"] in key.algorithms:
                try:
                    claims = self._decode_with_key(token, key)
                except jwt.InvalidSignatureError:
                    continue
                except jwt.MissingRequiredClaimError as error:
                    raise InvalidCredentialError(f"the token has no {error.claim} claim") from None
                except (jwt.PyJWTError, ValueError) as error:
                    cause = _ERROR_MESSAGES.get(type(error), "the token is malformed")
                    raise InvalidCredentialError(cause) from None
                return VerifiedToken(self._build_identity(claims), int(claims["exp"]), key)
        return None

    def _decode_with_key(self, token: str, key: SigningKey) -> Mapping[str, Any]:
        return jwt.decode(
            token,
            key.jwk,
            algorithms=key.algorithms,
            issuer=self._config.issuer,
            audience=self._config.audiences or None,
            leeway=_CLOCK_SKEW,
            options={"require": ["exp", "sub"], "verify_aud": bool(self._config.audiences)},
        )

    def _build_identity(self, claims: Mapping[str, Any]) -> Identity:
        names = self._claims
        tenant = claims.get(names.tenant)
        if not tenant or not isinstance(tenant, str):
            raise InvalidCredentialError(f"the token's {names.tenant} claim does not name a tenant")
        priority = claims.get(names.priority, "normal") if names.priority else "normal"
        if priority not in PRIORITIES:
            raise InvalidCredentialError(
                f"the token's {names.priority} claim is not one of {', '.join(PRIORITIES)}"
            )
        if names.models is None:
            return Identity(tenant, priority)
        models = claims.get(names.models, [])
        if isinstance(models, str):
            models = models.split()  # As OAuth writes `scope`.
        if not isinstance(models, list) or not all(isinstance(name, str) for name in models):
            raise InvalidCredentialError(f"the token's {names.models} claim is not a list of names")
        return Identity(tenant, priority, frozenset(models))
