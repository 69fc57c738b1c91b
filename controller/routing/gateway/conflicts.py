"""Detects listeners on one port with conflicting protocols or hostnames."""

from collections.abc import Mapping

from controller.runtime.conditions import MAX_LISTED_ITEMS, Condition, format_truncated_list
from datastore.gateway.gateway import CONFLICTED, PROTOCOLS, ListenerSpec
from datastore.gateway.listener import ListenerId

NO_CONFLICTS = "NoConflicts"
HOSTNAME_CONFLICT = "HostnameConflict"
PROTOCOL_CONFLICT = "ProtocolConflict"


class PortListeners:
    """The HTTP and HTTPS listeners of one port, indexed for constant-time conflict lookup."""

    def __init__(self, listeners: Mapping[ListenerId, ListenerSpec]) -> None:
        self._listeners = listeners
        ids = sorted(listeners)
        self._with_other_protocol = {
            protocol: [id for id in ids if listeners[id].protocol != protocol]
            for protocol in PROTOCOLS
        }
        self._by_hostname: dict[str, list[ListenerId]] = {}
        for id in ids:
            self._by_hostname.setdefault(listeners[id].hostname, []).append(id)

    def find_conflict(self, id: ListenerId, spec: ListenerSpec) -> Condition:
        """Return the `Conflicted` condition of a listener, which may be one of these."""
        reason, detail = PROTOCOL_CONFLICT, "another protocol"
        count = len(conflicting_ids := self._with_other_protocol.get(spec.protocol, []))
        if not count:
            reason, detail = HOSTNAME_CONFLICT, "the same hostname"
            conflicting_ids = self._by_hostname.get(spec.hostname, [])
            count = len(conflicting_ids) - (id in self._listeners)
        if not count:
            return Condition(CONFLICTED, False, NO_CONFLICTS, "No other listener conflicts with it")
        other_ids = [str(other) for other in conflicting_ids[: MAX_LISTED_ITEMS + 1] if other != id]
        names = format_truncated_list(other_ids, total_count=count)
        return Condition(CONFLICTED, True, reason, f"Port {spec.port} has {detail} in {names}")
