"""Describes a dry run of one request through the director. Nothing is reserved or sent."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple
from urllib.parse import unquote

import orjson
from multidict import CIMultiDict

from datastore.gateway.pool import INFERENCE_POOL
from datastore.kind import Kind
from datastore.provider import EXTERNAL_MODEL_PROVIDER
from datastore.route import MODEL_ROUTE
from datastore.server import MODEL_SERVER, format_server_name, get_pool_key
from datastore.time_slicing import iter_time_sliced
from router.app import Router
from router.context import RequestContext
from router.debug.explain_gateway import describe_invalid_rule, explain_listener
from router.debug.inventory import ResourceInventory
from router.debug.views import CandidateView, ExplainRequest, Explanation, RuleView, TargetView
from router.engines.backend import ServerBackend, check_adapter_support
from router.engines.backend_diagnosis import (
    PodDiagnosis,
    diagnose_adapter,
    diagnose_backend,
    diagnose_model,
    diagnose_pods,
)
from router.engines.diagnosis import EngineProblem
from router.engines.engine import Engine
from router.net.server.http_server import PROBE_PATHS
from router.pipeline.director import AdmissionTrace
from router.policy.auth.authenticator import iter_credentials
from router.protocol.apis import (
    CHAT,
    COMPLETIONS,
    MODELS,
    OTHER,
    STORED_RESPONSE,
    Api,
    ApiDialect,
    get_api,
)
from router.protocol.causes import format_names
from router.protocol.errors import RouterError
from router.protocol.prompt import build_prompt
from router.protocol.request import Request
from router.routing.gateway import ListenerMatch
from router.routing.matching import ModelRule, Target
from router.routing.targets import TargetAvailability


class _TargetPrediction(NamedTuple):
    """The expected outcome of a request that is routed to one target."""

    is_served: bool = True
    warning: str = ""
    is_final: bool = False
    """The failure would not cause a fallback to another target."""


class Explainer:
    def __init__(self, router: Router, inventory: ResourceInventory) -> None:
        self._router = router
        self._store = router.store
        self._director = router.director
        self._gateways = router.handler.gateways
        self._inventory = inventory

    async def explain_request(self, query: ExplainRequest) -> Explanation:
        result = Explanation(
            model=query.model, prompt_tokens=0, served=False, verdict="", rules=[], targets=[]
        )
        path = unquote(query.path.partition("?")[0])
        headers, api = CIMultiDict(query.headers), get_api(path)
        is_read = api is STORED_RESPONSE and not path.rstrip("/").endswith("/cancel")
        method = "GET" if is_read else "POST"
        request = Request(method, path, api, headers, query.path, model=query.model)
        self._director.request_filter.filter_head(request)
        try:
            await self._dry_run(
                query, RequestContext(request, "", b"", self._router.fleet.clock()), result
            )
        except RouterError as error:
            result.served, result.verdict = False, f"{error.status}: {error}."
            is_malformed = error.status == 400 and not result.rules
            if is_malformed or (error.code == "unknown_path" and not path.startswith("/v1/")):
                result.error = str(error)
        result.model = request.model
        result.warning &= result.served
        return result

    async def _dry_run(
        self, query: ExplainRequest, context: RequestContext, result: Explanation
    ) -> None:
        request, handler, gateways = context.request, self._router.handler, self._gateways
        is_main_port = not query.port or (gateways and query.port == gateways.main_port)
        is_metrics = request.path == "/metrics" and self._router.listener.metrics_handler
        if is_main_port and (request.path in PROBE_PATHS or is_metrics):
            result.error = result.verdict = (
                f"The router serves {request.path} itself; it is not an inference path."
            )
            return
        if not handler.is_loaded:
            result.verdict = " ".join(["503: routes are still loading.", *self._inventory.problems])
            return
        context.listener_match, http_rules, result.verdict = explain_listener(
            request, query.port, gateways, self._inventory
        )
        if result.verdict:
            result.rules += http_rules
            return
        if request.api is MODELS:
            request.method = "GET"
        # A user of the debug port may have no tenant's credential.
        is_anonymous = self._router.authenticator.enabled and not any(
            iter_credentials(request.headers)
        )
        trace = AdmissionTrace(skips_authentication=is_anonymous)
        if not await handler.admit_head(context, trace):
            result.verdict = f"The router serves GET {request.path} itself, without a pod."
            return
        if request.api is not STORED_RESPONSE:
            body = _build_body(query, request.api)
            handler.body_reader.check_size(len(body))
            request.prompt = build_prompt(request.parse_body(body), request.api.prompt_fields)
            result.prompt_tokens = request.prompt.token_count
        await self._explain_admission(result, context, trace, http_rules)
        if result.served and request.api is OTHER:
            _add_warning(result, "The path is in --extra-paths, so an engine may return 404.")
        if is_anonymous:
            _add_warning(
                result,
                "Without a credential it would get 401 instead; add one as a header to apply its"
                " models and limits.",
            )

    async def _explain_admission(
        self,
        result: Explanation,
        context: RequestContext,
        trace: AdmissionTrace,
        http_rules: Sequence[RuleView],
    ) -> None:
        """Describe the admission trace, including the targets of a rejected request."""
        request, listener_match, rejection = context.request, context.listener_match, None
        try:
            await self._director.admit_request(context, trace)
        except RouterError as error:
            rejection = error
        result.rules += (
            RuleView(route=str(rule.owner), rule=rule.name, mismatch=rule.find_mismatch(request))
            for rule in trace.evaluated_rules
        )
        http_rule = None
        is_unmatched = request.api is not STORED_RESPONSE and not isinstance(
            context.rule, ModelRule
        )
        if is_unmatched:  # No ModelRoute matched, so the HTTPRoute applies.
            result.rules += http_rules
            http_rule = listener_match.rule if listener_match else None
        if trace.targets:
            valid_share = 1 - http_rule.invalid_backend_share if http_rule else 1.0
            await self._score_targets(result, context, trace.targets, valid_share)
        if rejection is None or rejection.code == "invalid_route":
            if http_rule and http_rule.invalid_backend_share:
                _add_warning(result, describe_invalid_rule(http_rule, self._inventory))
        elif rejection.status != 404 or http_rule or not is_unmatched:
            raise rejection
        elif trace.evaluated_rules:
            result.verdict = "404: no rule matches this request."
        else:
            result.verdict = self._describe_unknown_model(request.model, listener_match)

    async def _score_targets(
        self,
        result: Explanation,
        context: RequestContext,
        targets: Sequence[Target],
        valid_share: float,
    ) -> None:
        """Describe `targets`, which together receive `valid_share` of the rule's requests."""
        request, selector = context.request, self._director.targets
        best = selector.filter_most_available(targets, request) or list(targets)
        availability = selector.get_availability(best[0], request)
        can_serve = availability < TargetAvailability.SCALING_FROM_ZERO
        if can_serve and request.headers.get(selector.session_header):
            best = [selector.select_target(targets, request)]
        total_weight = (
            sum(t.weight or 1 for t in best) if availability < TargetAvailability.NO_ENGINES else 0
        )
        predictions: list[_TargetPrediction] = []
        warnings, fallbacks = list[str](), list[str]()
        for target in filter(self._is_displayed, targets):
            share = (target.weight or 1) / total_weight if total_weight and target in best else 0
            view, prediction = await self._describe_target(target, share * valid_share, context)
            result.targets.append(view)
            if problem := self._diagnose_target(target, request):
                prediction = prediction._replace(is_served=False, warning=problem)
            if share:
                predictions.append(prediction)
            if prediction.warning and (share or problem):
                warnings.append(prediction.warning)
            if (
                prediction.is_served
                and selector.get_availability(target, request) < TargetAvailability.FAILING
            ):
                fallbacks.append(f"{view.kind} {view.name}")
        if not can_serve:
            causes = "; ".join(f"{view.kind} {view.name} ({view.note})" for view in result.targets)
            outcome = self._describe_unavailable(best[0], request, availability)
            result.verdict = f"{outcome}: {causes}."
            return
        can_fall_back = any(not (p.is_served or p.is_final) for p in predictions)
        if can_fall_back and fallbacks and not request.references_stored_response:
            warnings.append(f"A request that fails there falls back to {' or '.join(fallbacks)}.")
            predictions.append(_TargetPrediction())
        result.served = any(prediction.is_served for prediction in predictions)
        result.warning = bool(warnings)
        routing = _format_destinations(result.targets, result.served)
        result.verdict = " ".join([routing, *warnings] if result.served else [*warnings, routing])

    def _describe_unavailable(
        self, target: Target, request: Request, availability: TargetAvailability
    ) -> str:
        if availability == TargetAvailability.SCALING_FROM_ZERO:
            return "The request would be queued until a pod is ready"
        try:
            self._director.targets.require_backend(target, request)
        except RouterError as error:
            reason = "no target can serve the request" if error.status >= 500 else error.message
            return f"{error.status}: {reason}"
        return "No target can serve the request"

    def _describe_unknown_model(self, model: str, listener_match: ListenerMatch | None) -> str:
        if listener_match and (routes := self._store.get_routes(model)):
            scope = listener_match.listener.id if listener_match.listener else "this port and host"
            return f"404: ModelRoute {routes[0].meta.key} is not served by {scope}."
        sentences = [f"404: no route serves the model {model!r}."]
        names = self._store.list_model_names()
        if suggestions := get_close_matches(model[:256], names, n=1):
            sentences.append(f"Did you mean {suggestions[0]!r}?")
        elif names:
            sentences.append(f"The routes serve {format_names(names)}.")
        # The model name of an invalid route is unknown, so it could be `model`.
        unused_routes = [
            route.meta.key
            for route in self._inventory.list_resources(MODEL_ROUTE)
            if route.spec is None or model in (route.spec.model_name, *route.spec.lora_adapters)
        ]
        for key in sorted(unused_routes, key=lambda key: key.name != model)[:3]:
            state = self._inventory.get_readiness(MODEL_ROUTE, key)
            sentences.append(f"ModelRoute {key} is not in use ({state.reason}: {state.message}).")
        return " ".join(sentences + self._inventory.problems)

    def _is_displayed(self, target: Target) -> bool:
        """A standby has a target of each kind. Select the one that exists, or else the server."""
        fleet = self._router.fleet
        is_provider = target.key in fleet.providers and target.key not in fleet.servers
        return bool(target.weight) or target.is_external == is_provider

    def _diagnose_target(self, target: Target, request: Request) -> str | None:
        backend = self._director.targets.get_backend(target)
        problem = diagnose_backend(backend, self._router.fleet.clock()) if backend else None
        if problem or not isinstance(backend, ServerBackend):
            return problem
        if target.is_adapter(request):
            return diagnose_adapter(backend, request.model)
        return diagnose_model(backend, target.get_upstream_model(request, backend.model))

    async def _describe_target(
        self, target: Target, share: float, context: RequestContext
    ) -> tuple[TargetView, _TargetPrediction]:
        kind: Kind[Any] = EXTERNAL_MODEL_PROVIDER if target.is_external else MODEL_SERVER
        if pool := get_pool_key(target.key):
            kind = INFERENCE_POOL
        key, request, prediction = pool or target.key, context.request, _TargetPrediction()
        readiness = self._inventory.get_readiness(kind, key)
        view = TargetView(kind=kind.name, name=str(key), share=share, standby=not target.weight)
        if not readiness.ready:
            view.note = f"{readiness.reason}: {readiness.message}"
        if backend := self._director.targets.get_backend(target):
            view.upstream_model = target.get_upstream_model(request, backend.model)
            view.note = view.note or diagnose_backend(backend, self._router.fleet.clock()) or ""
            if isinstance(backend, ServerBackend):
                context.target, context.backend = target, backend
                prediction = await self._score_pods(view, context, backend)
            elif readiness.ready and backend.get_rejection(request):
                view.note = "The provider's API does not support this path"
        return view, prediction

    async def _score_pods(
        self, view: TargetView, context: RequestContext, backend: ServerBackend
    ) -> _TargetPrediction:
        director = self._director
        await director.sticky.fetch_binding(context)
        pods = await diagnose_pods(backend, self._router.fleet, director.watchdog.get_stall_seconds)
        unhealthy = {pod.engine: pod for pod in pods if pod.reason}
        trace, candidates = director.preview_scheduling(context), {}
        view.session = self._describe_session(context, backend, trace.chosen)
        view.cost_in_seconds = trace.is_in_seconds
        if trace.chosen and backend.members[trace.chosen].role == "prefill":
            view.note = "These are prefill pods; the decode pod is selected from the same group"
        prediction = self._predict_outcome(context, backend, trace.chosen, unhealthy)
        scores = zip(trace.engines, trace.terms, trace.cached_tokens, strict=False)
        for engine, terms, cached_tokens in sorted(
            scores, key=lambda score: (score[0] != trace.chosen, sum(score[1]))
        ):
            candidates[engine.endpoint.pod.name] = CandidateView(
                pod=engine.endpoint.pod.name,
                chosen=engine is trace.chosen,
                cost=sum(terms),
                terms=dict(zip(trace.term_names, terms, strict=True)),
                cached_tokens=cached_tokens,
                in_flight=engine.load.local_request_count,
                trouble=_format_problem(unhealthy[engine]) if engine in unhealthy else "",
            )
        for pod in pods:
            if not pod.can_serve:
                name = pod.pod.key.name
                candidates.setdefault(name, CandidateView(pod=name, excluded=_format_problem(pod)))
        async for engine, reason in iter_time_sliced(trace.excluded.items()):
            name, count = engine.endpoint.pod.name, engine.load.local_request_count
            candidates.setdefault(name, CandidateView(pod=name, in_flight=count, excluded=reason))
        view.candidates = list(candidates.values())
        return prediction

    def _predict_outcome(
        self,
        context: RequestContext,
        backend: ServerBackend,
        chosen: Engine | None,
        unhealthy: Mapping[Engine | None, PodDiagnosis],
    ) -> _TargetPrediction:
        """Predict the outcome on `chosen`, which the scheduler may select even if it is failing."""
        request, target, model = context.request, context.target, context.upstream_model
        assert target is not None
        if chosen is None or (
            context.rule and not self._director.flow_control.has_capacity(backend)
        ):
            server = format_server_name(backend.key)
            return _TargetPrediction(
                warning=f"{server} has no free capacity, so the request would be queued."
            )
        try:
            if backend.format_model_name(chosen, model, target.is_adapter(request)) != model:
                check_adapter_support(request, backend.get_profile(chosen))
        except RouterError as error:
            return _TargetPrediction(False, f"{error.status}: {error}.", is_final=True)
        if (diagnosis := unhealthy.get(chosen)) is None:
            return _TargetPrediction()
        warning = f"Pod {diagnosis.pod.key.name}: {diagnosis.detail}"
        if diagnosis.can_serve:
            return _TargetPrediction(warning=f"{warning}.")
        is_prefill = diagnosis.binding.role == "prefill"
        peers = backend.prefill_engines if is_prefill else backend.available_engines
        if (
            backend.retry.attempts > 0
            and backend.retry_budget.has_credit(context.identity.tenant)
            and context.pinned_engine is not chosen
            and any(peer not in unhealthy or unhealthy[peer].can_serve for peer in peers)
        ):
            warning += ", so the request would be retried on another pod."
            return _TargetPrediction(warning=warning)
        return _TargetPrediction(
            False, f"{warning}, and no other pod of its server would be tried."
        )

    def _describe_session(
        self, context: RequestContext, backend: ServerBackend, chosen: Engine | None
    ) -> str:
        sticky = self._director.sticky
        if backend.sticky is None:
            return ""
        if self._router.authenticator.enabled and not context.identity.tenant:
            return (
                "Sessions are sticky; with a valid credential as a header, this shows the binding"
            )
        if sticky.get_session_key(context, backend) is None:
            sources = ", ".join(f"{s.type} {s.name}" for s in backend.sticky.sources)
            return f"Sessions are sticky, but this request has no key in: {sources}"
        if not any(pods := sticky.get_bound_pods(context, backend)):
            return "The session is not bound yet"
        binding = f"The session is bound to {' and '.join(filter(None, reversed(pods)))}"
        is_kept = (
            chosen is not None and sticky.get_bound_engine(context, backend, (chosen,)) is chosen
        )
        return binding if is_kept else f"{binding}, which is unavailable, so it would be rebound"


def _build_body(query: ExplainRequest, api: Api) -> bytes:
    if query.body is not None:
        return query.body.encode()
    fields: dict[str, object]
    if api is CHAT or api.dialect is ApiDialect.ANTHROPIC:
        fields = {"messages": [{"role": "user", "content": query.prompt}]}
    else:
        fields = {"prompt" if api is COMPLETIONS else "input": query.prompt}
    return orjson.dumps(fields | {"stream": True})


def _format_problem(diagnosis: PodDiagnosis) -> str:
    if diagnosis.reason == EngineProblem.EJECTED:
        return f"is ejected: {diagnosis.detail}"
    return diagnosis.detail or f"is {diagnosis.reason}"


def _add_warning(result: Explanation, warning: str) -> None:
    result.verdict, result.warning = f"{result.verdict} {warning}".lstrip(), True


def _format_destinations(targets: list[TargetView], is_served: bool) -> str:
    selected = [target for target in targets if target.share]
    destinations = []
    for target in selected:
        pod = next((f"pod {c.pod} of " for c in target.candidates if c.chosen), "")
        share = f" ({target.share:.0%})" if len(selected) > 1 else ""
        destinations.append(f"{pod}{target.kind} {target.name}{share}")
    action = "routed to" if is_served else "attempted on"
    return f"The request would be {action} {' or '.join(destinations)}."
