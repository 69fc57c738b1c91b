"""Merges kubeconfig files as kubectl does.

kubernetes-asyncio takes `current-context` from the last file of a KUBECONFIG list and kubectl from
the first, so the two would use different clusters. It also fails on an empty or UTF-16 file, and
its errors quote whole entries, including tokens. So the files are merged here, and the library only
converts the selected cluster and user to credentials.
"""

import asyncio
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from controller.kube.plugin import ExecPlugin
from datastore.documents import DocumentError, parse_documents

if TYPE_CHECKING:
    from kubernetes_asyncio.client import Configuration

_SECTIONS = ("clusters", "users", "contexts")
_SHAPE_ERROR = "expected clusters, users, contexts and a current-context"
_PLUGIN_EXTENSION = "client.authentication.k8s.io/exec"
# client-go runs no plugin for a user that has one of these.
_STATIC_CREDENTIAL_FIELDS = (
    "token",
    "tokenFile",
    "username",
    "client-certificate",
    "client-certificate-data",
)

_Entries = dict[str, dict[str, tuple[dict[str, Any], Path]]]  # by section and name, with the file


@dataclass(frozen=True)
class KubeContext:
    """The selected context, with the settings that are not passed to the library."""

    name: str = ""
    plugin: ExecPlugin | None = field(default=None, repr=False)
    plugin_config: object = None
    namespace: str = ""


def load_kubeconfig(kubeconfig_paths: str, name: str, configuration: Configuration) -> KubeContext:
    """Populate `configuration` from the context `name`, by default `current-context`."""
    from kubernetes_asyncio.config.kube_config import ConfigNode, KubeConfigLoader

    context_name, entries = _merge_files(kubeconfig_paths, name)
    context = _get_entry(entries, "context", context_name)
    cluster = _get_entry(entries, "cluster", context.get("cluster"))
    user = _get_entry(entries, "user", context["user"]) if context.get("user") else {}
    if user.get("as"):
        raise ValueError("impersonation (`as`) is not supported; use that user's own credentials")
    plugin = None
    if (section := user.pop("exec", None)) and not any(map(user.get, _STATIC_CREDENTIAL_FIELDS)):
        plugin = _parse_plugin(section, entries["users"][context["user"]][1])
    merged = {
        section: [
            # Paths in an entry are relative to its file.
            ConfigNode(f"{section}[{name}]", entry, str(path))
            for name, (entry, path) in entries[section].items()
        ]
        for section in _SECTIONS
    }
    loader = KubeConfigLoader(merged, active_context=context_name, config_base_path=None)
    asyncio.run(loader.load_and_set(configuration))
    extensions = {
        extension["name"]: extension.get("extension")
        for extension in cluster.get("extensions") or ()
    }
    return KubeContext(
        context_name, plugin, extensions.get(_PLUGIN_EXTENSION), str(context.get("namespace") or "")
    )


def _parse_plugin(section: dict[str, Any], file: Path) -> ExecPlugin:
    fields = {name: value for name, value in section.items() if value is not None}
    try:
        plugin = msgspec.convert(fields, ExecPlugin)
    except msgspec.ValidationError as error:
        raise ValueError(f"the user's `exec` section: {error}") from None
    if os.sep in plugin.command:
        plugin.command = str(file.absolute().parent / plugin.command)
    return plugin


def _merge_files(kubeconfig_paths: str, context_name: str) -> tuple[str, _Entries]:
    """Return the context name and all entries. The first file that sets a value wins."""
    paths = [Path(file).expanduser() for file in kubeconfig_paths.split(os.pathsep) if file]
    if not (paths := [path for path in paths if path.exists()]):
        raise ValueError("no such file")
    entries: _Entries = {section: {} for section in _SECTIONS}
    for path in paths:
        try:
            documents = parse_documents(path.read_bytes())
        except DocumentError as error:
            raise ValueError(f"{path}, {error}" if len(paths) > 1 else str(error)) from None
        config = documents[0].data if documents else {}
        if not isinstance(config, dict):
            raise ValueError(_SHAPE_ERROR)
        context_name = context_name or config.get("current-context") or ""
        for section in _SECTIONS:
            for entry in config.get(section) or ():
                if not isinstance(entry, dict) or "name" not in entry:
                    raise ValueError(f"each of the {section} must have a name")
                entries[section].setdefault(entry["name"], (entry, path))
    if not context_name:
        hint = "no current-context; choose one with `kubectl config use-context`"
        raise ValueError(hint if entries["contexts"] else _SHAPE_ERROR)
    return context_name, entries


def _get_entry(entries: _Entries, entry_type: str, name: Any) -> dict[str, Any]:
    if name not in entries[f"{entry_type}s"]:
        raise ValueError(f"there is no {entry_type} named {name!r}")
    body = entries[f"{entry_type}s"][name][0].get(entry_type)
    if not isinstance(body, dict):
        raise ValueError(f"the {entry_type} {name!r} has no `{entry_type}` section")
    return body
