"""The `--config` file. Each section's model is defined next to the stage that it configures."""

from collections.abc import Iterator
from pathlib import Path
from typing import override

from pydantic import Field, ValidationInfo, field_validator

from datastore.documents import DocumentError, parse_documents
from datastore.redaction import redact_problem
from datastore.spec import InvalidSpecError, Problem, Spec, validate
from datastore.text import escape_unprintable
from router.flow_control.config import QueueConfig
from router.policy.auth.config import AuthConfig
from router.policy.limits.config import Tenants, normalize_tenants
from router.policy.sticky.config import StickyConfig
from router.scheduling.config import SchedulerConfig


class ConfigError(ValueError):
    """The config file is invalid. The message gives the file, line, field and cause."""


class RouterConfig(Spec):
    """Every section is optional."""

    auth: AuthConfig = AuthConfig()
    queue: QueueConfig = QueueConfig()
    scheduler: SchedulerConfig = SchedulerConfig()
    session_sticky: StickyConfig = StickyConfig()
    tenants: Tenants = Field(default_factory=dict)
    """By tenant name. "*" matches every other tenant."""

    @field_validator("tenants")
    @classmethod
    def _normalize_tenants(cls, tenants: Tenants, info: ValidationInfo) -> Tenants:
        auth = info.data.get("auth")
        return normalize_tenants(tenants, verifies_tokens=bool(auth and auth.jwks_uri))

    @override
    def find_problems(self) -> Iterator[Problem]:
        if self.tenants and not self.auth.enabled:
            cause = "needs auth.apiKeysFile or auth.jwksUri, since only a credential names a tenant"
            yield Problem(("tenants",), cause)


def load_config(path: Path | None) -> RouterConfig:
    if path is None:
        return RouterConfig()
    try:
        documents = parse_documents(path.read_bytes(), for_kubectl=False)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except DocumentError as error:
        raise ConfigError(f"{path}:{error.line}: {error.cause}") from None
    if not documents:
        # A failed save can leave a file empty, and that must not turn authentication off.
        raise ConfigError(f"{path}: the file is empty; write {{}} to use the defaults")
    if len(documents) > 1:
        raise ConfigError(f"{path}:{documents[1].line}: the config must be a single document")
    try:
        return validate(RouterConfig, documents[0].data)
    except InvalidSpecError as error:
        [document] = documents
        messages = (
            f"{path}:{document.get_line(problem.path)}: {redact_problem(problem, document)}"
            for problem in error.problems
        )
        raise ConfigError(escape_unprintable("; ".join(messages))) from None
