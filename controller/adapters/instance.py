"""One adapter on one engine: the active call, and the backoff from earlier calls."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from time import monotonic
from typing import Literal

from controller.adapters.engine import (
    AdapterEngineClient,
    AdapterEngineOptions,
    EngineCallError,
    get_trial_name,
)
from controller.adapters.placement import (
    LOADING_ACTIONS,
    UNLOADING_ACTIONS,
    AdapterAction,
    AdapterPodState,
)
from controller.timing import Backoff
from datastore.adapter import ModelAdapterSpec
from datastore.server import EndpointBinding

_BACKOFF_RESET_SECONDS = 600


@dataclass(slots=True)
class _CallHistory:
    """The calls for one generation of the spec."""

    generation: int = 0
    count: int = 0
    failure_count: int = 0
    error: str = ""
    not_before: float = 0.0

    def record_result(self, error: str, backoff: Backoff, *, sglang: bool) -> None:
        """Update the backoff. SGLang may repeatedly undo a load, so its successes back off too."""
        if not (error or sglang):
            self.count, self.failure_count, self.error = 0, 0, ""
            return
        now = monotonic()
        self.count = 1 + self.count * (now < self.not_before + _BACKOFF_RESET_SECONDS)
        self.error, self.failure_count = error, self.failure_count + 1 if error else 0
        self.not_before = now + backoff.get_delay(self.count)


class AdapterInstance:
    def __init__(self, engine: AdapterEngineClient, options: AdapterEngineOptions) -> None:
        self._options = options
        self.engine = engine
        self.active_action: AdapterAction | None = None
        self.task: asyncio.Task[None] | None = None
        self._calls = _CallHistory()
        self._source = ""
        self._trial_passed = False
        self._is_abandoned = False

    @property
    def backoff_remaining(self) -> float:
        """Seconds until the next call may be made."""
        return self._calls.not_before - monotonic()

    def abandon_action(self) -> None:
        """Stop a load, a trial or a replacement after its current call.

        That call is not cancelled: the engine would still complete it, and nothing would clean up.
        """
        self._is_abandoned = self.active_action in LOADING_ACTIONS

    def get_pod_state(
        self,
        spec: ModelAdapterSpec,
        generation: int,
        binding: EndpointBinding | None,
        *,
        was_draining: bool = False,
    ) -> AdapterPodState:
        """Return the adapter's state on this pod. Without a `binding`, the pod is not eligible."""
        if self._calls.generation != generation:
            self._calls = _CallHistory(generation)
        if self._source != spec.source:
            self._source, self._trial_passed = spec.source, False
            self.abandon_action()
        models, problem, calls = self.engine.models, self.engine.problem, self._calls
        version: Literal["nothing", "current", "outdated"] | None = None
        listed = (models or {}).get(spec.adapter_name)
        if models is None:
            pass
        elif listed is None:
            version = "nothing"
        elif listed.parent:
            version = "current" if listed.root in (None, spec.source) else "outdated"
        elif binding:  # An older vLLM would load it, and use it for base model requests.
            problem = f"serves a base model named {spec.adapter_name}"
        else:
            version = "nothing"
        return AdapterPodState(
            self.engine.endpoint.pod.name,
            binding is not None,
            binding.role if binding else None,
            binding.group if binding else None,
            version,
            problem,
            self.active_action,
            calls.failure_count,
            calls.error,
            is_backoff_over=self.backoff_remaining <= 0,
            is_abandoned=self._is_abandoned,
            source=(listed.root or "") if listed else "",
            trial_passed=self._trial_passed,
            is_trial_loaded=get_trial_name(spec.adapter_name) in (models or {}),
            was_draining=was_draining,
        )

    async def execute_action(
        self, spec: ModelAdapterSpec, wait_until_drained: Callable[[], Awaitable[None]]
    ) -> None:
        """Execute `active_action`. It stays set until routers have had time to poll the result."""
        calls, error = self._calls, ""
        try:
            await self._send_calls(spec, wait_until_drained)
        except EngineCallError as failure:
            error = str(failure)
        await self.engine.poll()
        if self.active_action == "trial":
            self._trial_passed = not (error or self._is_abandoned)
        else:
            error = self._verify_listing(spec, error)
        if self.active_action in UNLOADING_ACTIONS or (self.active_action == "load" and not error):
            await asyncio.sleep(self._options.propagation_delay)
        if self.active_action == "trial" and not error:
            calls.error = ""  # Keep the count, so that a failing `replace` backs off.
        else:
            calls.record_result(error, self._options.backoff, sglang=self.engine.sglang)
        if self.active_action == "replace":
            self._trial_passed = False
        self.active_action = self.task = None
        self._is_abandoned = False

    async def _send_calls(
        self, spec: ModelAdapterSpec, wait_until_drained: Callable[[], Awaitable[None]]
    ) -> None:
        engine, name, timeout = self.engine, spec.adapter_name, self._options.call_timeout
        if self.active_action == "trial":
            await engine.run_trial(name, spec.source)
        elif self.active_action == "remove_trial":
            await engine.unload(get_trial_name(name))
        if self.active_action in UNLOADING_ACTIONS:
            try:
                async with asyncio.timeout(timeout):
                    await wait_until_drained()
            except TimeoutError:
                cause = f"was not drained: status.drainingPods was not stored within {timeout:g}s"
                raise EngineCallError(cause) from None
            if not self._is_abandoned:
                await engine.unload(name)
        if self.active_action in ("load", "replace") and not self._is_abandoned:
            await engine.load(name, spec.source)

    def _verify_listing(self, spec: ModelAdapterSpec, error: str) -> str:
        """Return the call's error, corrected by the model list: "already loaded" is a success."""
        models, name = self.engine.models, spec.adapter_name
        listed = (models or {}).get(
            get_trial_name(name) if self.active_action == "remove_trial" else name
        )
        if self.active_action in LOADING_ACTIONS:
            is_done, mismatch = bool(listed and listed.root in (None, spec.source)), "does not list"
        else:
            is_done, mismatch = models is not None and listed is None, "still lists"
        if is_done:
            return ""
        return error or self.engine.problem or f"accepted the call, but {mismatch} the adapter"
