"""Stops retries and fallbacks from multiplying the load on a backend that fails as a whole."""

import math
from typing import Final

_MAX_BALANCE: Final = 50.0
_CREDIT_PER_REQUEST: Final = 0.2
_FALLBACK_INTERVAL: Final = 1.0
_MAX_TENANTS: Final = 4096


class _TenantBalance:
    def __init__(self) -> None:
        self.balance = _MAX_BALANCE
        self.failed_at = -math.inf


class RetryBudget:
    """One backend's credits. Each tenant has its own, so that none can spend another's.

    Only a retry that fails is charged, so one dead pod among live ones never drains it. Retries
    that were under way when it ran out leave a debt, which the first success cancels.
    """

    def __init__(self) -> None:
        self._balances: dict[str, _TenantBalance] = {}
        """Only those below `_MAX_BALANCE`."""

    def has_credit(self, tenant: str) -> bool:
        entry = self._balances.get(tenant)
        return entry is None or entry.balance >= 1

    def acquire_fallback(self, tenant: str, now: float) -> bool:
        """Return whether to allow a fallback. A standby earns no credit, so allow 1/s."""
        entry = self._balances.get(tenant)
        if entry is None or entry.balance >= 1:
            return True
        if now <= entry.failed_at + _FALLBACK_INTERVAL:
            return False
        entry.failed_at = now
        return True

    def record_request(self, tenant: str) -> None:
        if self._balances and (entry := self._balances.get(tenant)) is not None:
            entry.balance += _CREDIT_PER_REQUEST
            if entry.balance >= _MAX_BALANCE:
                del self._balances[tenant]

    def record_success(self, tenant: str) -> None:
        if self._balances and (entry := self._balances.get(tenant)) is not None:
            entry.balance = max(entry.balance, 1.0)

    def record_failed_retry(self, tenant: str, now: float) -> None:
        if tenant not in self._balances and len(self._balances) >= _MAX_TENANTS:
            del self._balances[next(iter(self._balances))]
        entry = self._balances.setdefault(tenant, _TenantBalance())
        entry.balance, entry.failed_at = max(entry.balance - 1, -_MAX_BALANCE), now
