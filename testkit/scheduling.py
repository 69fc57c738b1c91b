"""A harness for a real router's director, without sockets and with a manual clock."""

import inspect
import random
from typing import NamedTuple

import orjson
from multidict import CIMultiDict
from prometheus_client import CollectorRegistry

from datastore.meta import Key
from datastore.pod import Pod
from datastore.route import MODEL_ROUTE, Route
from datastore.server import MODEL_SERVER
from datastore.spec import validate
from datastore.store import Store
from router.app import Router
from router.config import RouterConfig
from router.context import Failure, FailureKind, Outcome
from router.protocol.apis import get_api
from router.protocol.causes import Cause, Reason
from router.protocol.engine_metrics import EngineMetrics
from router.protocol.identity import Identity
from router.protocol.models import ModelList
from router.protocol.prompt import BYTES_PER_TOKEN, Prompt
from router.protocol.request import Request
from router.protocol.usage import Usage
from router.settings import Settings
from testkit import manifests, simulated_time

CHAT = "/v1/chat/completions"
PD_GROUP = {
    "groupKey": "group",
    "prefillLabels": {"role": "prefill"},
    "decodeLabels": {"role": "decode"},
}


def generate_prompt(seed, size):
    """Return `size` bytes that share no prefix with those of another `seed`."""
    return random.Random(seed).randbytes(size)


def build_scheduler_config(*filters, args=None, **weights):
    """Return a `scheduler` config section. In `weights`, plugin names have underscores."""
    scorers = [
        {"name": name.replace("_", "-"), "weight": weight} for name, weight in weights.items()
    ]
    return {
        "pluginConfig": [
            {"name": name, "args": plugin_args} for name, plugin_args in (args or {}).items()
        ],
        "plugins": {"Filter": {"enabled": list(filters)}, "Score": {"enabled": scorers}},
    }


def run_without_awaiting(coroutine):
    """Return the result of `coroutine`, which must not suspend."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("the coroutine suspended")


def in_simulated_time(test):
    """Decorate an async test, so that it runs on an event loop with a simulated clock."""

    def run_test(**arguments):
        simulated_time.run_in_simulated_time(test(**arguments))

    run_test.__signature__ = inspect.signature(test)
    return run_test


async def _pass_health_check(engine):
    return True


class InFlightRequest:
    """A request's next attempt. `pod` is the index of its engine."""

    def __init__(self, harness, context, attempt=None):
        self._director, self.context = harness.director, context
        self.attempt = attempt or run_without_awaiting(harness.director.get_next_attempt(context))
        self.pod = self.attempt and harness.pod_indexes[self.attempt.engine]
        self._has_first_token = False  # At simulated time 0, `first_token_at` cannot show it.

    def report_first_token(self):
        """Report the first token, which the router sees only for a stream."""
        if self.context.request.stream:
            self._has_first_token = True
            self._director.record_first_token(self.context, self.attempt, b"")
        return self

    def complete_attempt(self, tokens=1, cached=0, counted=None):
        """Complete the attempt successfully, and leave the request open."""
        if not self._has_first_token:
            self._has_first_token = True
            self._director.record_first_token(self.context, self.attempt, b"")
        usage = Usage(counted or self.context.request.prompt.token_count, tokens, cached)
        self._director.finish_attempt(
            self.context, self.attempt, Outcome(None, usage, ended_at=self._director.clock())
        )

    def complete_request(self, tokens=1, cached=0, counted=None):
        self.complete_attempt(tokens, cached, counted)
        self._director.end_request(self.context, 200)
        return self

    def fail_attempt(self, kind):
        """Fail the attempt, and leave the request open."""
        outcome = Outcome(
            Failure(kind, Cause(Reason.CONNECTION_RESET)), ended_at=self._director.clock()
        )
        self._director.finish_attempt(self.context, self.attempt, outcome)

    def fail_request(self, kind=FailureKind.CANCELLED):
        self.fail_attempt(kind)
        self._director.end_request(self.context, 502)
        return self


class PodScore(NamedTuple):
    chosen: bool = False
    cost: float | None = None
    terms: dict | None = None
    cached_tokens: int = 0
    excluded: str | None = None


class SchedulerHarness:
    """`pods` is a count, or for a `pdGroup` a list of (group, role).

    Requests are queued only if it gets a `queue` config section and an event loop's `clock`.
    """

    def __init__(self, pods=4, config=None, policy=None, queue=None, clock=None):
        self.now, self._policy = 0.0, policy
        self.store = Store()
        settings = Settings(environment={"ACCESS_LOG_ENABLED": "false"})
        queue = {"lateBinding": False} if queue is None else queue
        config = validate(RouterConfig, {"scheduler": config or {}, "queue": queue})
        clock = clock or (lambda: self.now)
        router = Router(self.store, settings, config, CollectorRegistry(), clock)
        self.director, self.fleet, self.metrics = router.director, router.fleet, router.metrics
        router.prober.check_health = _pass_health_check
        self.create_pods(pods)
        route = MODEL_ROUTE.parse(manifests.build_model_route("demo", loraAdapters=["sql"]))
        self.store.routes.put(route.meta.key, Route(route.meta, route.spec))

    def create_pods(self, pods, restarts=0, unready=()):
        paired = not isinstance(pods, int)
        labels = [{"group": group, "role": role} for group, role in pods] if paired else [{}] * pods
        members = [
            Pod(
                Key("default", f"pod-{index}"),
                "",
                pod_labels,
                "127.0.0.1",
                "Running",
                index not in unready,
                restart_count=restarts,
            )
            for index, pod_labels in enumerate(labels)
        ]
        self.bind_pods(members, paired)

    def bind_pods(self, members, paired=False):
        selector = {"matchLabels": {"app": "demo"}} | ({"pdGroup": PD_GROUP} if paired else {})
        spec = {"workloadSelector": selector, "trafficPolicy": self._policy}
        server = MODEL_SERVER.parse(manifests.build_model_server("demo", **spec))
        self.store.put_server(server.meta, server.spec, members)
        self.backend = self.fleet.servers[server.meta.key]
        self.engines = sorted(self.backend.members, key=lambda engine: engine.number)
        self.pod_indexes = {engine: index for index, engine in enumerate(self.engines)}

    def admit_request(
        self,
        prompt=b"hi",
        *,
        model="demo",
        stream=True,
        session=None,
        tenant="",
        priority="normal",
        path=CHAT,
    ):
        """Return the context of a request that has been matched to its target."""
        headers = CIMultiDict({"X-Session-ID": session} if session else {})
        request = Request("POST", path, get_api(path), headers)
        request.parse_body(orjson.dumps({"model": model, "stream": stream}))
        request.reserved_bytes, request.prompt = (
            len(prompt),
            Prompt(prompt, len(prompt) // BYTES_PER_TOKEN),
        )
        context = self.director.begin_request(request)
        context.identity = Identity(tenant, priority)
        run_without_awaiting(self.director.admit_request(context))
        return context

    def dispatch_request(self, prompt=b"hi", *, pod_index=None, **options):
        """Dispatch a request, to the pod at `pod_index` if that is given."""
        context = self.admit_request(prompt, **options)
        context.pinned_engine = None if pod_index is None else self.engines[pod_index]
        return InFlightRequest(self, context)

    async def dispatch_through_queue(self, prompt=b"hi", **options):
        """Dispatch a request through the queue."""
        context = self.admit_request(prompt, **options)
        return InFlightRequest(self, context, await self.director.get_next_attempt(context))

    def run_request(self, prompt=b"hi", **options):
        """Dispatch a request and run it to completion. Return the index of its pod."""
        request = self.dispatch_request(prompt, **options)
        self.now += 0.1
        request.report_first_token()
        self.now += 1
        return request.complete_request(50).pod

    def apply_metrics(self, pod, **metrics):
        engine = self.engines[pod]
        engine.apply_metrics(
            EngineMetrics(**metrics), engine.load.request_count, self.fleet.clock()
        )
        self.fleet.notify_engine_observed(engine)

    def collect_metrics(self):
        """Return the router's metric families by name, as a scrape would see them."""
        for flush in self.metrics.pre_scrape_hooks:
            list(flush())
        return {family.name: family for family in self.metrics.families}

    def set_model_list(self, pod, names):
        self.engines[pod].inventory.update(names and ModelList(frozenset(names)), self.now)
        self.fleet.refresh_engine(self.engines[pod])

    def explain_request(self, prompt=b"hi", **options):
        """Return each pod's `PodScore` in a dry run, by pod index."""
        context = self.admit_request(prompt, **options)
        context.backend = self.backend
        trace = self.director.preview_scheduling(context)
        scores = {e: PodScore(excluded=reason) for e, reason in trace.excluded.items()}
        for engine, terms, cached in zip(
            trace.engines, trace.terms, trace.cached_tokens, strict=True
        ):
            named_terms = dict(zip(trace.term_names, terms, strict=True))
            scores[engine] = PodScore(engine is trace.chosen, sum(terms), named_terms, cached)
        return {self.pod_indexes[engine]: score for engine, score in scores.items()}
