"""Resolves each ExternalModelProvider's credential, and reports whether it is usable.

Messages name the Secret and the key, never the value.
"""

import re
from dataclasses import replace
from typing import override

from controller.kube.resources import SECRETS
from controller.routing.reconciler import RoutingReconciler
from controller.runtime.conditions import Condition, Status, format_truncated_list
from datastore.kind import Resource
from datastore.meta import Key, Meta
from datastore.provider import ExternalModelProviderSpec, Provider, SecretKeySelector
from datastore.secret import CREDENTIAL_LABEL, Secret
from datastore.spec import Problem

CREDENTIALS_RESOLVED = "CredentialsResolved"
CREDENTIAL_NOT_REQUIRED = "CredentialNotRequired"
CREDENTIAL_RESOLVED = "CredentialResolved"
CREDENTIAL_NOT_FOUND = "CredentialNotFound"
CREDENTIAL_KEY_NOT_FOUND = "CredentialKeyNotFound"
CREDENTIAL_INVALID = "CredentialInvalid"

READY = "Ready"
CONFIGURATION_INVALID = "ConfigurationInvalid"


class ProviderReconciler(RoutingReconciler[ExternalModelProviderSpec]):
    @override
    def set_up_watches(self) -> None:
        by_secret = self.controller.objects.add_index(_get_secret_keys)
        self.controller.watches(
            self.inputs.secrets, lambda key, _: (provider.meta.key for provider in by_secret[key])
        )
        self.inputs.secret_access.on_change(self.controller.enqueue_all)

    @override
    def apply(self, meta: Meta, spec: ExternalModelProviderSpec) -> Status:
        reference = spec.auth.secret_ref if spec.auth else None
        secret, denial = None, ""
        if reference:
            key = Key(meta.key.namespace, reference.name)
            if (secret := self.inputs.secrets.get(key)) is None:
                denial = self.inputs.secret_access.explain_denial(SECRETS.kind, key)
        credential, resolved = resolve_credential(reference, secret, denial)
        self.store.providers.put(meta.key, Provider(meta, spec, credential))
        self.log_warnings(meta.key, [denial] if denial else ())
        return build_status(resolved)

    @override
    def build_invalid_status(self, problems: tuple[Problem, ...]) -> Status:
        causes = format_truncated_list([str(problem) for problem in problems], "; ")
        unknown = Condition(
            CREDENTIALS_RESOLVED, None, CONFIGURATION_INVALID, "The spec is invalid"
        )
        return Status((unknown, Condition(READY, False, CONFIGURATION_INVALID, causes)))


def resolve_credential(
    reference: SecretKeySelector | None, secret: Secret | None, denial: str = ""
) -> tuple[str | None, Condition]:
    """Return the credential, or None if it is unusable, and the `CredentialsResolved` condition.

    `denial` is why the router cannot read the Secret, if that is why `secret` is None.
    """
    if reference is None:
        message = "The provider is called without a credential"
        return None, Condition(CREDENTIALS_RESOLVED, True, CREDENTIAL_NOT_REQUIRED, message)
    if secret is None:
        message = denial or (
            f"Secret {reference.name} does not exist, or lacks the label {CREDENTIAL_LABEL}=true"
        )
        return None, Condition(CREDENTIALS_RESOLVED, False, CREDENTIAL_NOT_FOUND, message)
    location = f"Key {reference.key} of Secret {reference.name}"
    raw = secret.data.get(reference.key, b"")
    if not raw:
        message = f"{location} is missing or empty"
        return None, Condition(CREDENTIALS_RESOLVED, False, CREDENTIAL_KEY_NOT_FOUND, message)
    if not re.fullmatch(rb"[ -~]+", value := raw.strip()):
        message = f"{location} is blank, or holds characters that a header cannot"
        return None, Condition(CREDENTIALS_RESOLVED, False, CREDENTIAL_INVALID, message)
    message = f"{location} is in use"
    return value.decode(), Condition(CREDENTIALS_RESOLVED, True, CREDENTIAL_RESOLVED, message)


def build_status(resolved: Condition) -> Status:
    """Build the status. `Ready` reflects only the configuration, never one replica's probes."""
    ready = Condition(READY, True, READY, "Requests can be sent to the provider")
    return Status((resolved, ready if resolved.status else replace(resolved, type=READY)))


def _get_secret_keys(provider: Resource[ExternalModelProviderSpec]) -> list[Key]:
    auth = provider.spec.auth if provider.spec else None
    return [Key(provider.meta.key.namespace, auth.secret_ref.name)] if auth else []
