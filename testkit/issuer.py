"""An identity provider on loopback: it publishes a JWKS and signs tokens."""

import time

import jwt
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec

ISSUER = "https://issuer.example"
AUDIENCE = "inferlane"


def build_public_jwk(key, algorithm, **fields):
    return jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key(), as_dict=True) | fields


def build_claims(**changes):
    """Return valid claims, updated with `changes`. A None value removes a claim."""
    valid = {"iss": ISSUER, "aud": AUDIENCE, "sub": "alice", "exp": int(time.time()) + 600}
    return {name: value for name, value in (valid | changes).items() if value is not None}


def sign_token(key, algorithm, payload=None, **headers):
    return jwt.encode(payload or build_claims(), jwt.Key.load(key, algorithm), headers=headers)


class Issuer:
    def __init__(self):
        self.fetch_count = 0
        self.build_response = None  # If set, its response is sent instead of the JWKS.
        self.rotate_key("first")

    def rotate_key(self, kid):
        """Sign with a new key, and publish only that one."""
        self.kid, self.key = kid, ec.generate_private_key(ec.SECP256R1())
        self.jwks = [build_public_jwk(self.key, "ES256", kid=kid)]

    def create_token(self, **changes):
        return sign_token(self.key, "ES256", build_claims(**changes), kid=self.kid)

    @property
    def config(self):
        """The `auth` section that trusts this issuer."""
        return {"issuer": ISSUER, "audiences": [AUDIENCE], "jwksUri": self.uri}

    async def _serve_jwks(self, request):
        self.fetch_count += 1
        return (
            self.build_response() if self.build_response else web.json_response({"keys": self.jwks})
        )

    async def __aenter__(self):
        app = web.Application()
        app.router.add_get("/jwks", self._serve_jwks)
        self._runner = web.AppRunner(app, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.uri = f"http://127.0.0.1:{self._runner.addresses[0][1]}/jwks"
        return self

    async def __aexit__(self, *exc_info):
        await self._runner.cleanup()
