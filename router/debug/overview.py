"""Filters, sorts and truncates the status for the page.

The status of a large fleet is slow to build, so all clients share one snapshot, whose TTL is
`_SNAPSHOT_TTL_FACTOR` times its build time.
"""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from operator import attrgetter
from time import monotonic
from typing import NamedTuple

from datastore.meta import Key
from datastore.time_slicing import iter_time_sliced
from router.app import Router
from router.debug.inventory import ResourceInventory
from router.debug.status import DEGRADED, build_status
from router.debug.views import (
    AttentionItem,
    GenericObjectView,
    LoadView,
    ObjectView,
    Overview,
    OverviewQuery,
    PodView,
    ProviderView,
    RouterStatus,
    RouteView,
    ServerView,
    TableQuery,
    TableView,
)
from router.engines.backend_diagnosis import TERMINATING

_SNAPSHOT_TTL_FACTOR = 20
_MAX_SNAPSHOT_TTL = 10.0
_MAX_ATTENTION_ITEMS = 100
_MAX_MODELS = 200
_KINDS_BY_TABLE = {"pods": "Pod", "providers": "Provider", "servers": "Server", "routes": "Route"}

_BackendKey = tuple[str, str]


class _StatusSnapshot(NamedTuple):
    created_at: float
    status: RouterStatus
    tables: dict[str, Sequence[ObjectView]]
    """Each table is sorted by name."""


class OverviewBuilder:
    def __init__(self, router: Router, inventory: ResourceInventory) -> None:
        self._router = router
        self._inventory = inventory
        self._snapshot_lock = asyncio.Lock()
        self._snapshot: _StatusSnapshot | None = None

    async def build_overview(self, query: OverviewQuery) -> Overview:
        created_at, status, tables = await self._get_snapshot()
        text = query.filter.strip().lower()
        matching = await _filter_tables(tables, text) if text else tables
        await asyncio.sleep(0)
        idle_ids = set(map(id, self._iter_scaled_to_zero(status)))
        concerns = [
            AttentionItem(kind=_KINDS_BY_TABLE.get(name) or getattr(view, "kind", ""), subject=view)
            for name, views in tables.items()
            for view in views
            if view.warning or not view.ready
            if view.reason not in (DEGRADED, TERMINATING) and id(view) not in idle_ids
            if isinstance(view, RouteView) or view.message not in status.problems
        ]
        concerns.sort(key=lambda concern: concern.subject.urgency)
        table_views = {}
        for name, views in tables.items():
            await asyncio.sleep(0)
            table_views[name] = TableView(
                rows=_select_rows(matching[name], query.tables.get(name) or TableQuery()),
                matching=len(matching[name]),
                total=len(views),
                ready=sum(map(attrgetter("ready"), views)),
            )
        models = dict.fromkeys(chain.from_iterable(route.models for route in status.routes))
        return Overview(
            state=status.state,
            age=monotonic() - created_at,
            problems=status.problems,
            in_flight=self._router.recent_traffic.in_flight,
            concerns=concerns[:_MAX_ATTENTION_ITEMS],
            concern_count=len(concerns),
            tables=table_views,
            models=list(models)[:_MAX_MODELS],
            has_gateways=self._router.handler.gateways is not None,
        )

    def _iter_scaled_to_zero(self, status: RouterStatus) -> Iterator[ObjectView]:
        """Yield servers that queue until a pod starts, and their otherwise healthy routes."""
        idle_keys = set[_BackendKey]()
        for server in status.servers:
            backend = self._router.fleet.servers.get(Key(server.namespace, server.name))
            if backend and backend.hold_timeout and not server.matched_pods:
                idle_keys.add((server.namespace, server.name))
                yield server
        ready = (view for view in (*status.servers, *status.providers) if view.ready)
        healthy_keys = idle_keys.union(*map(_list_backend_keys, ready))
        for route in status.routes if idle_keys else ():
            if route.reason == "NoReadyBackends" and healthy_keys.issuperset(
                _list_backend_keys(route)
            ):
                yield route

    async def _get_snapshot(self) -> _StatusSnapshot:
        async with self._snapshot_lock:
            if self._snapshot is None:
                started_at = monotonic()
                status = await build_status(self._router, self._inventory)
                tables = {name: getattr(status, name) for name in _KINDS_BY_TABLE}
                tables["others"] = list(chain.from_iterable(status.others.values()))
                self._snapshot = _StatusSnapshot(started_at, status, tables)
                ttl = min(_SNAPSHOT_TTL_FACTOR * (monotonic() - started_at), _MAX_SNAPSHOT_TTL)
                asyncio.get_running_loop().call_later(ttl, self._expire_snapshot)
            return self._snapshot

    def _expire_snapshot(self) -> None:
        self._snapshot = None


def _select_rows(views: Sequence[ObjectView], query: TableQuery) -> list[ObjectView]:
    """Sort and truncate. The default order is by urgency, then by load if rows are omitted."""
    if query.sort == "name":
        return sorted(views, key=attrgetter("title"), reverse=query.descending)[: query.rows]
    if query.sort:
        # Unknown values sort last in both directions.
        known = [view for view in views if getattr(view, query.sort, None) is not None]
        known.sort(key=attrgetter(query.sort), reverse=query.descending)
        unknown = [view for view in views if getattr(view, query.sort, None) is None]
        return (known + unknown)[: query.rows]
    if len(views) > query.rows and isinstance(views[0], LoadView):
        views = sorted(views, key=attrgetter("in_flight"), reverse=True)
    return sorted(views, key=attrgetter("urgency"))[: query.rows]


async def _filter_tables(
    tables: dict[str, Sequence[ObjectView]], text: str
) -> dict[str, Sequence[ObjectView]]:
    """Keep the objects that contain `text`, and the routes, backends and pods linked to them.

    An exact `namespace/name` takes precedence, so `a/route-1` does not match `a/route-10`.
    """
    matches, exact_matches = list[ObjectView](), list[ObjectView]()
    async for view in iter_time_sliced(chain.from_iterable(tables.values())):
        if text in "\n".join(filter(None, _list_search_terms(view))).lower():
            (exact_matches if view.title.lower() == text else matches).append(view)
    matches = exact_matches or matches
    ids = set(map(id, matches))
    pods, routes, backends = set[_BackendKey](), set[_BackendKey](), set[_BackendKey]()
    async for view in iter_time_sliced(matches):
        (pods if isinstance(view, PodView) else routes if _is_route(view) else backends).update(
            _list_backend_keys(view)
        )
    pod_filter, route_filter = routes | backends, pods | backends
    backend_filter = pods | routes | backends

    def is_included(view: ObjectView) -> bool:
        keys = (
            pod_filter
            if isinstance(view, PodView)
            else route_filter
            if _is_route(view)
            else backend_filter
        )
        return id(view) in ids or not keys.isdisjoint(_list_backend_keys(view))

    return {
        name: [view async for view in iter_time_sliced(views) if is_included(view)]
        for name, views in tables.items()
    }


def _is_route(view: ObjectView) -> bool:
    """Return whether `view` is a ModelRoute, or an HTTPRoute with pools."""
    return isinstance(view, RouteView) or (isinstance(view, GenericObjectView) and bool(view.pools))


def _list_backend_keys(view: ObjectView) -> Iterable[_BackendKey]:
    """Return the backends linked to `view`, named as in `PodView.servers`."""
    match view:
        case PodView():
            return [(view.namespace, name) for name in view.servers]
        case RouteView():
            return [(view.namespace, name) for name in (*view.targets, *view.standbys)]
        case GenericObjectView():
            pools = (pool.partition("/")[::2] for pool in view.pools)
            own_key = [(view.namespace, f"{view.kind}/{view.name}")]
            return [(namespace, f"InferencePool/{name}") for namespace, name in pools] or own_key
    return [(view.namespace, view.name)]


def _list_search_terms(view: ObjectView) -> Iterable[str | None]:
    match view:
        case PodView():
            return view.title, view.reason, view.address, view.role
        case RouteView():
            return view.title, view.reason, *view.models
        case ServerView():
            return view.title, view.reason, view.model
        case ProviderView():
            return view.title, view.reason, view.model, view.url
    return view.title, view.reason, getattr(view, "kind", None)
