"""Limits that all replicas share on one Valkey or Redis server.

One task sends the pending commands to the server as one batch. So a burst needs one connection, a
charge is applied before any later request of this replica is evaluated, and a client disconnect
cannot interrupt a command and leak its tokens.

The server does not increment and decrement requests in flight, since a lost command would leak a
slot. Each batch reports this replica's count, under a lease that expires if the replica dies.
"""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Literal, NamedTuple

from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import TimeoutError as RedisTimeoutError

from router.clock import Clock
from router.net.valkey import OutageTracker, ValkeyClient, ValkeySettings
from router.policy.limits.account import Account
from router.policy.limits.buckets import Amounts, Balance, Quota
from router.policy.limits.session import BatchSession, DataLostError
from router.protocol.errors import RouterError
from router.settings import Settings

_BATCH_SIZE = 100  # Encoding a larger batch would block the event loop.
_RENEWALS_PER_LEASE = 5
_MIN_QUOTA_SECONDS = 3600  # A limit with a shorter unit soon refills anyway.
_NO_AMOUNTS: Amounts = (0, 0, 0)


class _Command(NamedTuple):
    action: Literal["take", "charge", "cap", "read"]
    account: Account
    quota: Quota
    amounts: Amounts = _NO_AMOUNTS
    reply: asyncio.Future[Balance | None] | None = None


class SharedBuckets:
    def __init__(
        self,
        server: ValkeySettings,
        settings: Settings,
        clock: Clock,
        *,
        on_status: Callable[[SharedBuckets], None],
        on_fallback: Callable[[], None],
    ) -> None:
        """`on_status` is called after each heartbeat and each failure."""
        self.server = server
        client = ValkeyClient(server, timeout=settings.shared_limit_timeout)
        self.session = BatchSession(client, lease=settings.in_flight_lease_seconds)
        self.outage = OutageTracker(server, "limits", "this replica enforces its share of each")
        self.connection_epoch = object()
        """Replaced whenever the session resumes."""
        self.dataset: object = server.address
        """Replaced whenever the server loses data. Until then the address identifies the data."""
        self._settings = settings
        self._clock = clock
        self._on_status = on_status
        self._on_fallback = on_fallback
        self._accounts: OrderedDict[str, Account] = OrderedDict()
        """By key, in the order of their periodic refresh."""
        self._stale_accounts: OrderedDict[str, Account] = OrderedDict()
        self._leased: set[Account] = set()
        """The accounts for which the server may hold a lease of this replica."""
        self._commands: deque[_Command] = deque()
        """A batch stays at the front until its reply arrives."""
        self._unconfirmed_batch: list[_Command] = []
        self._is_interrupted = False
        """Whether the session's last call has not succeeded."""
        self._has_work = asyncio.Event()
        self._heartbeat_at = self._renew_at = self._reconnect_at = 0.0
        self._is_closing = False
        self._first_contact_deadline = self._clock() + settings.first_contact_timeout
        """Until then, or until the server first replies, an unread balance is not assumed full."""

    def add_account(self, account: Account) -> None:
        self._accounts[account.key] = account
        account.connection_epoch = None
        self.schedule_refresh(account)
        self._has_work.set()

    def remove_account(self, account: Account) -> None:
        if self._accounts.get(account.key) is account:
            del self._accounts[account.key]
            self._stale_accounts.pop(account.key, None)

    def schedule_refresh(self, account: Account) -> None:
        """Read the account's balance with the next batch that has space, or the next heartbeat."""
        if self._accounts.get(account.key) is account:
            self._stale_accounts[account.key] = account

    def has_balance(self, account: Account) -> bool:
        """Whether the server is up and has all of the account's usage."""
        is_synced = account.dataset == self.dataset and not account.has_unsynced_usage
        return self.outage.error is None and is_synced

    def get_share_divisor(self) -> int:
        """Return the number of replicas that divide each balance: 1 while the server is up."""
        return 1 if self.outage.error is None else self.session.status.replica_count

    def is_awaiting_first_contact(self) -> bool:
        """Whether the server has never replied, and the error may be transient."""
        error = self.outage.error
        is_down = isinstance(error, RedisConnectionError | RedisTimeoutError | OSError)
        if error is None or not is_down or self.server.get_remedy(error):
            return False
        return self._clock() < self._first_contact_deadline

    async def acquire(self, account: Account, tokens: int) -> Balance:
        """Like `Buckets.acquire`. An admitted request is added to the account's `in_flight`.

        Raises a 503 `RouterError` if the balance of a quota is not known yet.
        """
        for _ in range(2):  # The session may resume at once, which allows a second attempt.
            if self.outage.error is not None:
                break
            reply = asyncio.get_running_loop().create_future()
            command = _Command("take", account, account.quota, (tokens, 0, 1), reply)
            self._enqueue_command(command)
            try:
                balance: Balance | None = await reply
            except asyncio.CancelledError:
                if not reply.cancelled():
                    self._undo_acquire(command, reply.result())
                raise
            if balance is not None:
                return balance
        if account.quota.seconds >= _MIN_QUOTA_SECONDS and self.is_awaiting_first_contact():
            message = "the router has not yet read the remaining quota from its store"
            raise RouterError(503, "quota_unknown", message, error_type="rate_limit")
        self._on_fallback()
        balance = account.evaluate_request(tokens, self.session.status.replica_count)
        if balance.granted:
            account.in_flight += 1
            self._defer_charge(account, (tokens, 0, 1))
        return balance

    async def read_balance(self, account: Account) -> Balance | None:
        """Refresh the account's copy. Return the stored balance, or None if the server is down."""
        if self.outage.error is not None:
            return None
        reply: asyncio.Future[Balance | None] = asyncio.get_running_loop().create_future()
        self._enqueue_command(_Command("read", account, account.quota, reply=reply))
        return await reply

    def charge(self, account: Account, amounts: Amounts) -> None:
        """Charge `amounts`, and report the account's `in_flight` to the server."""
        if self.outage.error is not None:
            self._defer_charge(account, amounts)
        elif any(amounts) or account in self._leased:
            self._enqueue_command(_Command("charge", account, account.quota, amounts))

    def close(self) -> None:
        """Make `run` send the pending commands and return."""
        self._is_closing = True
        self._has_work.set()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        timer = loop.call_soon(self._has_work.set)
        try:
            while not self._is_closing:
                if (now := self._clock()) >= self._heartbeat_at:
                    self._heartbeat_at = now + self._settings.heartbeat_interval
                    timer.cancel()
                    timer = loop.call_later(
                        self._settings.heartbeat_interval, self._request_heartbeat
                    )
                    is_up = self.outage.error is None
                    await (self._send_heartbeat() if is_up else self._resume_session())
                elif self.outage.error is None and (self._commands or self._stale_accounts):
                    await self._execute_batch()
                else:
                    self._has_work.clear()
                    await self._has_work.wait()
        finally:
            timer.cancel()
            try:
                with suppress(Exception):
                    async with asyncio.timeout(self._settings.shared_limit_timeout):
                        await self._flush_commands()
            finally:
                self.outage.mark_closed()
                self._abandon_commands()
                await self.session.disconnect()

    def _request_heartbeat(self) -> None:
        self._heartbeat_at = 0.0
        self._has_work.set()

    async def _send_heartbeat(self) -> None:
        """Renew leases, and refresh the copies that were refreshed longest ago."""
        if (now := self._clock()) >= self._renew_at:
            self._renew_at = now + self._settings.in_flight_lease_seconds / _RENEWALS_PER_LEASE
            self._renew_leases()
        for key, account in list(islice(self._accounts.items(), _BATCH_SIZE)):
            self._accounts.move_to_end(key)
            self._stale_accounts[key] = account
        await self._execute_batch(heartbeat=True)
        self._on_status(self)

    async def _flush_commands(self) -> None:
        """Charge the requests that ended just before a shutdown, and free their slots."""
        if self.outage.error is not None or self._is_interrupted:
            await self._resume_session()
        self._stale_accounts = OrderedDict(
            entry for entry in self._stale_accounts.items() if not self.has_balance(entry[1])
        )
        if self.outage.error is None:
            self._renew_leases()
        while self.outage.error is None and (self._commands or self._stale_accounts):
            await self._execute_batch()
        if self.outage.error is None:
            await self.session.unregister()

    def _renew_leases(self) -> None:
        for account in self._leased:
            self._enqueue_command(_Command("charge", account, account.quota))

    def _enqueue_command(self, command: _Command) -> None:
        account = command.account
        if account.connection_epoch is not self.connection_epoch or account.has_unsynced_usage:
            self._synchronize_account(account)
        self._stale_accounts.pop(account.key, None)  # Every reply refreshes the copy.
        self._commands.append(command)
        self._has_work.set()

    def _synchronize_account(self, account: Account) -> None:
        """Queue the usage that the server has lost or missed, before the account's next command."""
        if self._accounts.get(account.key) is not account:
            return
        account.connection_epoch, quota = self.connection_epoch, account.quota
        if account.dataset != self.dataset and not account.is_full():
            self._commands.append(_Command("cap", account, quota, account.get_levels()))
        if account.has_unsynced_usage:
            self._commands.append(_Command("charge", account, quota, account.pop_unsynced_usage()))
        elif account.in_flight and quota.in_flight:
            self._commands.append(_Command("charge", account, quota))

    def _defer_charge(self, account: Account, amounts: Amounts) -> None:
        if any(amounts):
            account.add_unsynced_usage(amounts, self.session.status.replica_count)
            self.schedule_refresh(account)

    async def _execute_batch(self, *, heartbeat: bool = False) -> None:
        while self._stale_accounts and len(self._commands) < _BATCH_SIZE:
            _, account = self._stale_accounts.popitem(last=False)
            self._enqueue_command(_Command("read", account, account.quota))
        batch = self._unconfirmed_batch = list(islice(self._commands, _BATCH_SIZE))
        keys: list[str] = []
        encoded: list[list[str | float]] = []
        leased_counts: dict[Account, int] = {}
        for action, account, quota, amounts, _ in batch:
            keys.append(account.key)
            arguments: list[str | float] = [action, *quota, *amounts]
            encoded.append(arguments)
            if action != "read" and (quota.in_flight or account in self._leased):
                self._leased.add(account)
                # After its first command, only the server knows which requests it admitted.
                arguments.append(-1 if account in leased_counts else account.in_flight)
                leased_counts.setdefault(account, account.in_flight)
        self._is_interrupted = True
        try:
            balances = await self.session.execute(keys, encoded, heartbeat=heartbeat)
        except Exception as error:  # A route can name the address, so the reply may be anything.
            await self._handle_failure(error)
            return
        self._is_interrupted, self._unconfirmed_batch = False, []
        self._first_contact_deadline = 0.0
        for balance in balances:
            command = self._commands.popleft()
            account = command.account
            if self._accounts.get(account.key) is account:
                account.record_balance(command.quota, balance, self.dataset)
            if command.reply is None:
                continue
            account.in_flight += balance.granted
            if account in leased_counts:
                leased_counts[account] += balance.granted
            if command.reply.cancelled():
                self._undo_acquire(command, balance)
            else:
                command.reply.set_result(balance)
        self._leased.difference_update(key for key, count in leased_counts.items() if not count)

    async def _handle_failure(self, error: Exception) -> None:
        """Resume at once if the server may be up, but only once per heartbeat interval."""
        may_be_up = isinstance(error, DataLostError | RedisConnectionError | ConnectionError)
        if may_be_up and (now := self._clock()) >= self._reconnect_at:
            self._reconnect_at = now + self._settings.heartbeat_interval
            await self._resume_session()
        else:
            self._mark_down(error)

    async def _resume_session(self) -> None:
        self._is_interrupted = True
        try:
            granted_flags = await self.session.resume()
        except Exception as error:
            self._mark_down(error)
            return
        self._abandon_commands()
        self._is_interrupted = False
        self.outage.mark_up()
        self.connection_epoch, self._renew_at = object(), 0.0
        if granted_flags is None:
            self.dataset = object()
        self._stale_accounts.update(self._accounts)
        # An abandoned command has been accounted for locally, so it must not count twice.
        for command, granted in zip(self._unconfirmed_batch, granted_flags or (), strict=False):
            if granted and command.action != "cap":
                self._refund_command(command)
        self._unconfirmed_batch = []
        self._on_status(self)

    def _mark_down(self, error: Exception) -> None:
        self.outage.mark_down(error)
        self._abandon_commands()
        self._on_status(self)

    def _abandon_commands(self) -> None:
        while self._commands:
            command = self._commands.popleft()
            if command.action == "charge":
                self._defer_charge(command.account, command.amounts)
            if command.reply is not None and not command.reply.done():
                command.reply.set_result(None)

    def _undo_acquire(self, command: _Command, balance: Balance | None) -> None:
        """Undo the "take" command of a request whose client has disconnected."""
        if balance is not None and balance.granted:
            command.account.in_flight -= 1
            self._refund_command(command)

    def _refund_command(self, command: _Command) -> None:
        inputs, outputs, requests = command.amounts
        self.charge(command.account, (-inputs, -outputs, -requests))
