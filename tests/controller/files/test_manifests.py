import asyncio
import json
import os
import re

import pytest
import yaml
from click.testing import CliRunner
from prometheus_client import CollectorRegistry

from controller.files.manifest_set import list_manifest_files
from controller.files.manifests import ManifestSource
from controller.files.watcher import ReloadMetrics
from datastore.store import StoreObserver
from router.cli import main
from testkit.manifests import (
    build_model_adapter,
    build_model_route,
    build_model_server,
    build_provider,
    build_provider_secret,
)
from testkit.router import ROOT, build_backend_manifests
from testkit.table import ManifestRoutingTable
from testkit.wait import wait_until


def build_annotated_server(name, *engines):
    """Build a server that lists `engines` in its annotation. All share one selector."""
    server = build_model_server(name, {"app": "same"})
    server["metadata"]["annotations"] = {
        "inferlane/endpoints": ", ".join(engine.address for engine in engines)
    }
    return server


def write_manifests(path, *documents):
    path.with_suffix(".tmp").write_text(yaml.safe_dump_all(documents))
    path.with_suffix(".tmp").rename(path)


async def list_models(router):
    return [model["id"] for model in (await router.get("/v1/models")).json["data"]]


@pytest.fixture
def serve(routers):
    return lambda *paths: routers.spawn("serve", *(f"--manifests={path}" for path in paths))


async def test_pod_documents_and_annotations_bind_engines_per_server(tmp_path, engines, serve):
    one, two, pod = [await engines.start(model=name) for name in ("one", "two", "pod")]
    (tmp_path / "more").mkdir()
    documents = [
        build_annotated_server("one", one),
        build_annotated_server("two", two),
        build_model_route("one"),
        build_model_route("two"),
    ]
    documents += build_provider("hosted", secret="key"), build_provider_secret("key", "s3cret")
    documents.append(build_model_adapter("sql", "one") | {"status": "not read"})
    (tmp_path / "a.yaml").write_bytes(yaml.safe_dump_all(documents).encode("utf-16"))
    listing = {"apiVersion": "v1", "kind": "List", "items": build_backend_manifests("pod", pod)}
    (tmp_path / "more" / "b.json").write_text(json.dumps(listing))
    router = await serve(tmp_path / "a.yaml", tmp_path / "more")

    for name in ("one", "two", "pod") * 4:
        assert (await router.send_chat(name)).status == 200
    assert [len(engine.requests) for engine in (one, two, pod)] == [4, 4, 4]
    [hosted] = json.loads((await router.run_command("status", "--json")).output)["providers"]
    assert hosted["ready"]

    write_manifests(tmp_path / "more" / "c.yml", build_model_route("added", "one"))
    (tmp_path / "more" / "b.json").unlink()

    async def is_reloaded():
        return await list_models(router) == ["added", "one", "two"]

    await wait_until(is_reloaded)
    assert router.stderr.count("Ignoring ModelAdapter default/sql") == 1


async def test_invalid_edit_keeps_last_good_state_and_valid_edit_fails_no_request(
    tmp_path, engines, serve
):
    old, new = await engines.start(), await engines.start()
    path = tmp_path / "routes.yaml"
    write_manifests(path, build_annotated_server("old", old), build_model_route("demo", "old"))
    router = await serve(path)
    statuses = []

    async def send_requests():
        while not new.requests:
            statuses.append((await router.send_chat()).status)
            await asyncio.sleep(0.002)

    sending = asyncio.create_task(send_requests())
    write_manifests(
        path, build_annotated_server("new", new), build_model_route("demo", "new", rulez=[])
    )
    await router.wait_for_log(r"last good manifests: \S+routes.yaml:\d+: .* did you mean 'rules'")
    assert await router.get_metric("inferlane_file_stale", source="manifests") == 1
    path.unlink()
    await router.wait_for_log("routes.yaml: No such file")
    assert not new.requests

    write_manifests(path, build_annotated_server("new", new), build_model_route("demo", "new"))
    await sending
    assert set(statuses) == {200}
    await router.wait_for_log("reloaded the manifests")
    assert await router.get_metric("inferlane_file_stale", source="manifests") == 0


@pytest.fixture
def start_source(background, controller_metrics):
    async def start(path):
        table = ManifestRoutingTable(controller_metrics)
        source = ManifestSource([path], table, ReloadMetrics(CollectorRegistry()))
        background.start(source.run())
        await source.synced.wait()
        return source, table.store

    return start


async def test_route_is_stored_after_its_new_backend(tmp_path, start_source):
    def build_route(name):
        return build_model_route(
            "demo", rules=[{"targetModels": [{"externalModelProviderName": name}]}]
        )

    path = tmp_path / "routes.yaml"
    write_manifests(path, build_provider("old"), build_route("old"))
    _, store = await start_source(path)
    backends_at_each_change = []

    class RouteObserver(StoreObserver):
        def on_route_changed(self, key, route):
            backends_at_each_change.append({backend.name for backend in store.providers})

    store.add_observer(RouteObserver())
    # The edit of the old backend enqueues the route before the new backend.
    write_manifests(
        path, build_provider("old", model="edited"), build_provider("new"), build_route("new")
    )
    await wait_until(lambda: len(backends_at_each_change) == 2)
    assert backends_at_each_change == [{"old"}, {"old", "new"}]


async def test_truncated_file_keeps_its_objects(tmp_path, start_source):
    path = tmp_path / "routes.yaml"
    (tmp_path / "always-empty.yaml").touch()
    write_manifests(path, build_model_route("demo"))
    source, store = await start_source(tmp_path)

    path.write_text("\n")
    await wait_until(lambda: source.problems or not store.routes)
    assert store.list_model_names() == ["demo"]
    assert f"{path}: is empty" in source.problems[0]

    path.write_text("# nothing for now\n")
    await wait_until(lambda: not store.routes and not source.problems)


async def test_deeply_nested_aliases_keep_last_good_state(tmp_path, start_source):
    path = tmp_path / "routes.yaml"
    write_manifests(path, build_model_route("demo"))
    source, store = await start_source(path)
    levels = "".join(f"- &a{n + 1} {'[' * 50}*a{n}{']' * 50}\n" for n in range(20))
    path.write_text(f"- &a0 []\n{levels}")
    await wait_until(lambda: source.problems, timeout=10)
    assert "routes.yaml:3: nested more than 100 levels deep" in source.problems[0]
    assert store.list_model_names() == ["demo"]


async def test_stat_error_is_not_treated_as_deletion(tmp_path, start_source):
    write_manifests(tmp_path / "routes.yaml", build_model_route("demo"))
    source, store = await start_source(tmp_path)
    # As on a failing disk, `stat` fails with an error other than ENOENT.
    (tmp_path / "link").symlink_to("x" * 300)
    (tmp_path / "link").rename(tmp_path / "routes.yaml")
    await wait_until(lambda: source.problems or not store.routes)
    assert store.list_model_names() == ["demo"]


async def test_documented_export_script_is_applied_atomically(tmp_path, start_source):
    page = (ROOT / "docs/deploying.md").read_text()
    [script] = re.findall(r"```sh\n([^`]*kubectl get[^`]*routes.yaml\n)```", page)
    # Prints a route named as the kind, and waits for a line before it ends.
    route = json.dumps(build_model_route("%s", "demo", modelName="%s"))
    kubectl = f"kubectl() {{ printf '{route}\\n' $2 $2; echo >&2; read line; }}\n"
    write_manifests(tmp_path / "routes.yaml", build_model_route("old"))
    _, store = await start_source(tmp_path)
    pipe = asyncio.subprocess.PIPE
    shell = await asyncio.create_subprocess_shell(
        kubectl + script, cwd=tmp_path, stdin=pipe, stderr=pipe, env={"PATH": os.defpath}
    )
    await shell.stderr.readline()
    write_manifests(tmp_path / "other.yaml", build_model_route("other"))
    await wait_until(lambda: "other" in store.list_model_names())
    assert store.list_model_names() == ["old", "other"]

    await shell.communicate(b"\n\n")
    await wait_until(lambda: store.list_model_names() == ["modelroutes", "modelservers", "other"])


def test_mounted_config_map_is_read_once_and_symlink_loop_terminates(tmp_path):
    (tmp_path / "..2026").mkdir()
    (tmp_path / "..2026" / "a.yaml").touch()
    (tmp_path / "..data").symlink_to("..2026")
    (tmp_path / "a.yaml").symlink_to("..data/a.yaml")
    (tmp_path / "loop").symlink_to(".")
    assert list_manifest_files([tmp_path, tmp_path / "a.yaml"]) == [tmp_path / "a.yaml"]


def test_invalid_manifests_fail_startup_with_one_line(tmp_path):
    write_manifests(tmp_path / "a.yaml", build_model_server("a", port="http"))
    result = CliRunner().invoke(main, ["serve", "--manifests", str(tmp_path)])
    [line] = result.output.splitlines()
    assert line.startswith(f"Error: {tmp_path}/a.yaml:")
    assert "ModelServer a: spec.workloadPort.port: must be an integer" in line
    assert result.exit_code == 1
