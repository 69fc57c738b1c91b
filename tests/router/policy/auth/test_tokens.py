import asyncio
import hmac
import json
import time
from contextlib import asynccontextmanager

import jwt
import pytest
from aiohttp import web
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from jwt.utils import base64url_encode

from datastore.spec import validate
from router.metrics.families import Counter
from router.policy.auth.api_keys import hash_credential
from router.policy.auth.config import AuthConfig
from router.policy.auth.jwks import KeySet, parse_key_set
from router.policy.auth.tokens import KeysUnavailableError, TokenVerifier
from router.protocol.identity import Identity, InvalidCredentialError
from testkit.issuer import AUDIENCE, Issuer, build_claims, build_public_jwk, sign_token
from testkit.wait import wait_until

pytestmark = pytest.mark.filterwarnings("error::jwt.warnings.RemovedInPyjwt3Warning")

RSA_KEY = rsa.generate_private_key(65537, 2048)


@pytest.fixture
async def issuer():
    async with Issuer() as issuer:
        yield issuer


@asynccontextmanager
async def start_verifier(issuer, max_age=300, min_interval=0.01, **section):
    fetches = Counter("fetches", "", ["result"])
    key_set = KeySet(
        issuer.uri, fetches, time.monotonic, max_age=max_age, min_interval=min_interval
    )
    verifier = TokenVerifier(validate(AuthConfig, issuer.config | section), key_set)
    task = asyncio.create_task(key_set.run())
    try:
        yield lambda token: verifier.verify_token(token, hash_credential(token))
    finally:
        task.cancel()


async def is_rejected(verify, token):
    try:
        await verify(token)
    except InvalidCredentialError, KeysUnavailableError:
        return True
    return False


@pytest.mark.parametrize(
    ("algorithm", "key"),
    [
        ("RS256", RSA_KEY),
        ("PS512", RSA_KEY),
        ("ES384", ec.generate_private_key(ec.SECP384R1())),
        ("EdDSA", ed25519.Ed25519PrivateKey.generate()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_asymmetric_signature_is_accepted_without_alg_or_kid(issuer, algorithm, key):
    issuer.jwks.append(build_public_jwk(key, algorithm))
    async with start_verifier(issuer) as verify:
        assert await verify(sign_token(key, algorithm)) == Identity("alice")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"exp": int(time.time()) - 1}, "has expired"),
        ({"exp": 1}, "has expired"),
        ({"exp": None}, "no exp claim"),
        ({"exp": "soon"}, "malformed"),
        ({"nbf": 2**33}, "not valid yet"),
        ({"iat": 2**33}, "not valid yet"),
        ({"iss": "https://issuer"}, "another issuer"),
        ({"iss": None}, "no iss claim"),
        ({"aud": ["billing"]}, "another audience"),
        ({"aud": None}, "no aud claim"),
        ({"sub": None}, "no sub claim"),
        ({"sub": ""}, "does not name a tenant"),
    ],
)
async def test_invalid_claims_are_rejected_with_cause(issuer, changes, cause):
    async with start_verifier(issuer) as verify:
        with pytest.raises(InvalidCredentialError, match=cause):
            await verify(issuer.create_token(**changes))


async def test_one_matching_audience_and_small_clock_skew_are_accepted(issuer):
    async with start_verifier(issuer) as verify:
        assert await verify(
            issuer.create_token(aud=["billing", AUDIENCE], iat=int(time.time()) + 20)
        )
    async with start_verifier(issuer, audiences=[], allowAnyAudience=True) as verify:
        assert await verify(issuer.create_token(aud="billing"))


def build_raw_token(header, sign):
    body = b".".join(
        base64url_encode(json.dumps(part).encode()) for part in (header, build_claims())
    )
    return (body + b"." + base64url_encode(sign(body))).decode()


async def test_unsigned_forged_and_algorithm_swapped_tokens_are_rejected(issuer):
    issuer.jwks += [
        build_public_jwk(RSA_KEY, "RS256", kid="rsa", alg="RS256"),
        {"kty": "oct", "kid": "shared", "k": base64url_encode(b"s" * 32).decode()},
    ]
    pem = RSA_KEY.public_key().public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    unknown_key = ec.generate_private_key(ec.SECP256R1())
    tokens = [
        build_raw_token({"alg": "none", "kid": "rsa"}, lambda body: b""),
        build_raw_token({"alg": "RS256", "kid": "rsa"}, lambda body: b""),
        build_raw_token({"alg": ["RS256"], "kid": {}}, lambda body: b""),
        build_raw_token(
            {"alg": "HS256", "kid": "rsa"}, lambda body: hmac.digest(pem, body, "sha256")
        ),
        sign_token(b"s" * 32, "HS256", kid="shared"),
        sign_token(RSA_KEY, "PS256", kid="rsa"),
        sign_token(RSA_KEY, "RS256", kid=issuer.kid),
        sign_token(unknown_key, "ES256", kid=issuer.kid),
        sign_token(unknown_key, "ES256", jwk=build_public_jwk(unknown_key, "ES256")),
        *("", "a.b.c", "é.\udcff.", base64url_encode(b"[" * 5000).decode() + ".e30."),
    ]
    async with start_verifier(issuer) as verify:
        assert await verify(sign_token(RSA_KEY, "RS256", kid="rsa"))
        for token in tokens:
            with pytest.raises(InvalidCredentialError):
                await verify(token)


def test_unusable_jwks_entries_are_skipped():
    entries = [
        build_public_jwk(rsa.generate_private_key(65537, 1024), "RS256", kid="weak"),
        build_public_jwk(RSA_KEY, "RS256", kid="encryption", use="enc"),
        jwt.get_algorithm_by_name("RS256").to_jwk(RSA_KEY, as_dict=True) | {"kid": "private"},
        *({"kty": "RSA"}, {"kty": "oct"}, {"kty": "EC", "alg": "none"}, {"kty": []}, "junk"),
        build_public_jwk(RSA_KEY, "RS256", kid="good"),
    ]

    assert [key.id for key in parse_key_set(json.dumps({"keys": entries}).encode())] == ["good"]


async def test_cached_token_expires(issuer, monkeypatch):
    token, later = issuer.create_token(), time.time() + 601
    async with start_verifier(issuer) as verify:
        await verify(token)
        monkeypatch.setattr(time, "time", lambda: later)

        assert await is_rejected(verify, token)


@pytest.mark.parametrize("kid", ["second", "first"])
async def test_rotation_accepts_new_key_immediately_and_rejects_old_key(issuer, kid):
    async with start_verifier(issuer) as verify:
        await verify(old := issuer.create_token())
        issuer.rotate_key(kid)

        assert all(await asyncio.gather(*(verify(issuer.create_token()) for _ in range(10))))
        assert await is_rejected(verify, old)
        assert issuer.fetch_count == 2


async def test_unknown_key_ids_cause_one_fetch_per_interval(issuer):
    async with start_verifier(issuer, min_interval=300) as verify:
        await verify(valid := issuer.create_token())
        issuer.kid = "unknown"
        assert all(
            await asyncio.gather(*(is_rejected(verify, issuer.create_token()) for _ in range(30)))
        )

        waiting = asyncio.create_task(is_rejected(verify, issuer.create_token()))
        assert await verify(valid)
        assert not (await asyncio.wait([waiting], timeout=0.05))[0]

    assert await waiting
    assert issuer.fetch_count == 2


async def test_rotated_key_is_accepted_after_fetch_rate_limit_is_exhausted(issuer):
    async with start_verifier(issuer, min_interval=0.2) as verify:
        await verify(issuer.create_token())
        issuer.kid = "unknown"
        assert await is_rejected(verify, issuer.create_token())

        issuer.rotate_key("second")

        assert await verify(issuer.create_token()) == Identity("alice")


@pytest.fixture
def checked_tokens(monkeypatch):
    """The tokens whose signature has been checked, in order."""
    tokens, decode = [], jwt.decode
    monkeypatch.setattr(jwt, "decode", lambda t, *a, **k: tokens.append(t) or decode(t, *a, **k))
    return tokens


async def test_reordered_or_added_keys_keep_token_cache(issuer, checked_tokens):
    async with start_verifier(issuer) as verify:
        await verify(token := issuer.create_token())
        issuer.jwks.insert(0, build_public_jwk(RSA_KEY, "RS256", kid="rsa"))
        await verify(sign_token(RSA_KEY, "RS256", kid="rsa"))

        await verify(token)

    assert checked_tokens.count(token) == 1


async def test_tenant_with_many_tokens_evicts_only_its_own_cache_entries(
    issuer, checked_tokens, monkeypatch
):
    monkeypatch.setattr("router.policy.auth.tokens._MAX_CACHED_TOKENS", 12)
    before = [issuer.create_token(sub=name, jti=str(n)) for name in ("a", "b") for n in range(2)]
    after = [issuer.create_token(sub="c", jti=str(n)) for n in range(2)]
    flood = [issuer.create_token(sub="flood", jti=str(n)) for n in range(60)]
    async with start_verifier(issuer) as verify:
        for token in (*before, *flood[:30], *after, *flood[30:], *before, *after, flood[0]):
            await verify(token)

    assert [checked_tokens.count(token) for token in before + after] == [1] * 6
    assert checked_tokens.count(flood[0]) == 2


async def test_expired_tokens_are_evicted_before_valid_ones(issuer, checked_tokens, monkeypatch):
    monkeypatch.setattr("router.policy.auth.tokens._MAX_CACHED_TOKENS", 4)
    later = time.time() + 601
    valid = [issuer.create_token(jti=str(n), exp=int(later) + 600) for n in range(3)]
    async with start_verifier(issuer) as verify:
        for name in "abcd":
            await verify(issuer.create_token(sub=name))
        monkeypatch.setattr(time, "time", lambda: later)
        for token in valid * 2:
            await verify(token)

    assert checked_tokens[4:] == valid


async def test_periodic_fetch_revokes_withdrawn_key(issuer):
    async with start_verifier(issuer, max_age=0.02) as verify:
        await verify(token := issuer.create_token())
        issuer.jwks = []

        await wait_until(lambda: is_rejected(verify, token))


@pytest.mark.parametrize(
    "build_response",
    [
        lambda: web.Response(status=500),
        lambda: web.Response(status=302, headers={"Location": "/jwks"}),
        lambda: web.Response(text="<html>"),
        lambda: web.json_response([]),
        lambda: web.json_response({"keys": [], "padding": "x" * 2**20}),
    ],
    ids=["error", "redirect", "html", "no keys", "huge"],
)
async def test_failed_fetch_accepts_no_token_at_startup_and_keeps_known_keys(
    issuer, build_response
):
    issuer.build_response = build_response
    async with start_verifier(issuer, max_age=0.01, min_interval=0.01) as verify:
        with pytest.raises(KeysUnavailableError):
            await verify(issuer.create_token())

        issuer.build_response, fetches = None, issuer.fetch_count
        await wait_until(lambda: issuer.fetch_count >= fetches + 2)
        assert await verify(issuer.create_token())

        issuer.build_response, fetches = build_response, issuer.fetch_count
        await wait_until(lambda: issuer.fetch_count >= fetches + 2)
        assert await verify(issuer.create_token(sub="bob"))


async def test_claims_set_tenant_priority_and_models(issuer):
    names = {"tenant": "org", "priority": "tier", "models": "models"}
    async with start_verifier(issuer, claims=names) as verify:
        full = await verify(issuer.create_token(org="acme", tier="high", models=["a", "b"]))
        assert full == Identity("acme", "high", frozenset("ab"))
        assert (await verify(issuer.create_token(org="acme", models="a b"))).models == frozenset(
            "ab"
        )
        assert await verify(issuer.create_token(org="acme")) == Identity(
            "acme", "normal", frozenset()
        )
        for invalid_claims in (
            {},
            {"org": 1},
            {"org": "a", "tier": "top"},
            {"org": "a", "models": [1]},
        ):
            assert await is_rejected(verify, issuer.create_token(**invalid_claims))
