"""Authenticates a request by its headers, before its body is read.

It fails closed. An invalid config is rejected entirely and the last valid one stays in force. No
reload can disable authentication, since a partly written file would look the same.
"""

import asyncio
import logging
from collections.abc import Collection, Iterator, Mapping

from router.clock import Clock
from router.context import RequestContext
from router.metrics.families import MetricRegistry
from router.policy.auth.api_keys import ApiKeys, hash_credential, load_api_keys
from router.policy.auth.config import AUDIENCE_REQUIRED, AuthConfig
from router.policy.auth.jwks import KeySet
from router.policy.auth.tokens import KeysUnavailableError, TokenVerifier
from router.policy.replaceable import run_current
from router.protocol.errors import RouterError, quote_truncated
from router.protocol.identity import Identity, InvalidCredentialError
from router.settings import Settings
from router.setup_problems import SetupProblems

log = logging.getLogger(__name__)

_CREDENTIAL_HEADERS = frozenset({b"authorization", b"x-api-key"})
_NO_CREDENTIAL_MESSAGE = "no credential: send 'Authorization: Bearer <credential>' or 'x-api-key'"


class Authenticator:
    def __init__(
        self,
        settings: Settings,
        config: AuthConfig,
        metrics: MetricRegistry,
        problems: SetupProblems,
        clock: Clock,
    ) -> None:
        self._clock = clock
        self._problems = problems
        self._config_file = settings.config
        self._key_set: KeySet | None = None
        self._tokens: TokenVerifier | None = None
        self._key_set_changed = asyncio.Event()
        self._fetches = metrics.add_counter(
            "inferlane_jwks_fetches_total",
            "Fetches of the issuer's keys, by result: success or failure.",
            ("result",),
        )
        key_file = config.resolve_key_file(self._config_file)
        self._apply_config(config, load_api_keys(key_file) if key_file else ApiKeys(()))

    @property
    def verifies_tokens(self) -> bool:
        return self._tokens is not None

    @property
    def api_key_tenants(self) -> Collection[str]:
        return self._api_keys.tenants

    async def reconfigure(self, config: AuthConfig) -> None:
        """Apply the `auth` section, or raise ValueError and change nothing."""
        if self.enabled and not config.enabled:
            raise ValueError("auth: authentication is on, and only a restart can turn it off")
        key_file, api_keys = config.resolve_key_file(self._config_file), self._api_keys
        if key_file != self._key_file:
            api_keys = await asyncio.to_thread(load_api_keys, key_file) if key_file else ApiKeys(())
        self._apply_config(config, api_keys)

    def _apply_config(self, config: AuthConfig, api_keys: ApiKeys) -> None:
        self.enabled, self._key_file = config.enabled, config.resolve_key_file(self._config_file)
        self._api_keys = api_keys
        if config.jwks_uri != (self._key_set.uri if self._key_set else ""):
            if config.jwks_uri.lower().startswith("http:"):
                log.warning("auth.jwksUri is plain HTTP: an on-path attacker can forge tokens")
            uri = config.jwks_uri
            self._key_set = KeySet(uri, self._fetches, self._clock) if uri else None
            self._key_set_changed.set()
        self._tokens = TokenVerifier(config, self._key_set) if self._key_set else None
        self._problems.resolve(AUDIENCE_REQUIRED)
        if config.is_audience_missing:
            self._problems.report(AUDIENCE_REQUIRED, AUDIENCE_REQUIRED)

    async def reload_keys(self) -> None:
        if key_file := self._key_file:
            api_keys = await asyncio.to_thread(load_api_keys, key_file)
            if key_file == self._key_file:
                self._api_keys = api_keys

    async def run(self) -> None:
        """Refresh the current key set periodically."""
        await run_current(lambda: self._key_set, self._key_set_changed)

    async def authenticate_request(self, context: RequestContext) -> None:
        request = context.request
        request.dropped_headers |= _CREDENTIAL_HEADERS
        request.uses_engine_key = True
        causes, is_jwks_unavailable = [], False
        # Some SDKs send both headers, one of them a placeholder.
        for credential in iter_credentials(request.headers):
            digest = hash_credential(credential)
            identity = self._api_keys.find_identity(digest)
            try:
                if identity is None and self._tokens is not None:
                    identity = await self._tokens.verify_token(credential, digest)
                    context.verified_token = credential
            except InvalidCredentialError as error:
                causes.append(str(error))
            except KeysUnavailableError:
                is_jwks_unavailable = True
            if identity is not None:
                context.identity = identity
                return
            causes.append("the API key is not known")
        if is_jwks_unavailable:
            message = "tokens cannot be verified yet: the issuer's keys have not been fetched"
            raise RouterError(503, "jwks_unavailable", message, error_type="authentication")
        context.add_response_headers(b"WWW-Authenticate: Bearer\r\n")
        cause = causes[0] if causes else _NO_CREDENTIAL_MESSAGE
        raise RouterError(401, "invalid_api_key", cause, error_type="authentication")


def iter_credentials(headers: Mapping[str, str]) -> Iterator[str]:
    scheme, _, token = headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "bearer" and (token := token.strip()):
        yield token
    if key := headers.get("X-Api-Key", "").strip():
        yield key


def authorize_request(context: RequestContext) -> None:
    """Check that the credential may use the request's models.

    This runs before route matching, so a 403 does not reveal which models exist.
    """
    request, identity = context.request, context.identity
    if identity.models is not None:
        _check_model(identity, request.model, "model")
        # SGLang accepts an adapter, or one per prompt, in addition to the model.
        adapters = request.get_field("lora_path")
        adapter_names = filter(None, adapters if isinstance(adapters, list) else [adapters])
        for adapter in dict.fromkeys(map(str, adapter_names)):
            _check_model(identity, adapter, "lora_path")
        if request.get_field("lora_id") is not None:  # SGLang's own id, which no list can name.
            message = "this credential is limited to some models, and cannot use 'lora_id'"
            raise RouterError(
                403, "model_not_allowed", message, error_type="authorization", param="lora_id"
            )


def _check_model(identity: Identity, name: str, param: str) -> None:
    if not identity.can_use_model(name):
        message = f"this credential may not use model {quote_truncated(name)}"
        raise RouterError(
            403, "model_not_allowed", message, error_type="authorization", param=param
        )
