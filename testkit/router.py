"""Routers for tests, on real sockets: in this process, or as the `inferlane` command.

engine = await engines.start()
router = await routers.start(*build_backend_manifests("demo", engine))
response = await router.send_chat()
"""

import asyncio
import json
import os
import re
import signal
import sys
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import aiohttp
import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from datastore.meta import Meta
from router.cli import main
from router.cli.runtime import RouterRuntime
from router.settings import Settings
from testkit import manifests
from testkit.wait import wait_until

ROOT = Path(__file__).parents[1]
CHAT = "/v1/chat/completions"


def build_ready_pod(name, labels, ip):
    return manifests.build_pod(name, labels, uid=name) | manifests.build_pod_status(ip)


def build_backend_manifests(name, *engines, **server_spec):
    """Build a pod per engine, a ModelServer and a ModelRoute. The engines must share a port."""
    pods = [build_ready_pod(f"{name}-{n}", {"app": name}, e.host) for n, e in enumerate(engines)]
    port = engines[0].port if engines else 8000
    return (
        *pods,
        manifests.build_model_server(name, port=port, **server_spec),
        manifests.build_model_route(name),
    )


def build_chat_body(model="demo", content="Hello", **fields):
    return {"model": model, "messages": [{"role": "user", "content": content}], **fields}


@dataclass
class BufferedResponse:
    status: int
    headers: object
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        return self.json["error"]

    @property
    def events(self):
        """The data of each SSE event, parsed as JSON except for `[DONE]`."""
        payloads = re.findall(r"^data: (.*)$", self.body.decode(), re.MULTILINE)
        return [data if data == "[DONE]" else json.loads(data) for data in payloads]


class RouterClient:
    """A client of a router's inference, metrics and debug ports."""

    session: aiohttp.ClientSession
    url: str
    metrics_url: str
    debug_url: str

    @property
    def port(self):
        return int(self.url.rpartition(":")[2])

    async def request(self, method, path, **options):
        async with self.session.request(method, self.url + path, **options) as response:
            return BufferedResponse(response.status, response.headers, await response.read())

    async def get(self, path, **options):
        return await self.request("GET", path, **options)

    async def post(self, path, json=None, **options):
        return await self.request("POST", path, json=json, **options)

    async def send_chat(self, model="demo", content="Hello", headers=None, **fields):
        return await self.post(CHAT, build_chat_body(model, content, **fields), headers=headers)

    def open_stream(self, model="demo", content="Hello", headers=None, **fields):
        """Start a streamed chat. `async with` or `await` gives aiohttp's response, still unread."""
        body = build_chat_body(model, content, stream=True, **fields)
        return self.session.post(self.url + CHAT, json=body, headers=headers)

    async def run_command(self, *arguments, input=None):
        """Run `inferlane status` or `explain` on this router. Returns click's `Result`."""
        port = f"--debug-port={self.debug_url.rpartition(':')[2]}"
        invoke = CliRunner(catch_exceptions=False).invoke
        return await asyncio.to_thread(invoke, main, [*arguments, port], input)

    async def get_samples(self):
        async with self.session.get(self.metrics_url) as response:
            page = await response.text()
        return [s for family in text_string_to_metric_families(page) for s in family.samples]

    async def get_metric(self, name, /, **labels):
        """Return the sum of the series of `name` that have `labels`."""
        samples = await self.get_samples()
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    async def get_nonzero_gauges(self):
        """Return the nonzero gauges of active, waiting or buffered work."""
        prefixes = ("kthena_router_active_", "inferlane_buffered_", "inferlane_waiting_")
        samples = [s for s in await self.get_samples() if s.value and s.name.startswith(prefixes)]
        return {f"{s.name}{s.labels}": s.value for s in samples}

    async def wait_until_idle(self):
        async def is_idle():
            return not await self.get_nonzero_gauges()

        await wait_until(is_idle)


class _ManualSource:
    """An object source that the test fills with `apply` and `delete`."""

    def __init__(self, table):
        self.synced = asyncio.Event()
        self.problems = []
        self.run = table.run


class LocalRouter(RouterClient):
    def __init__(self, runtime, session, log):
        self.runtime = runtime
        self.app = runtime.router
        self.session = session
        self._log = log

    async def apply(self, *documents):
        for document in documents:
            for cache, key, parse in self._find_caches(document):
                cache.put(key, parse(document))
        await self.runtime.table.wait_until_idle()

    async def delete(self, *documents):
        for document in documents:
            for cache, key, _ in self._find_caches(document):
                cache.put(key, None)
        await self.runtime.table.wait_until_idle()

    async def read_access_log_lines(self, count=1):
        """Return the access log's lines once there are `count`. The default format is JSON."""
        await wait_until(lambda: self._log.read_bytes().count(b"\n") >= count)
        return self._log.read_text().splitlines()

    async def read_access_log(self, count=1):
        return [json.loads(line) for line in await self.read_access_log_lines(count)]

    def _find_caches(self, document):
        table, key = self.runtime.table, Meta.from_document(document).key
        kinds = [kind for kind in table.kinds.values() if kind.resource.kind == document["kind"]]
        assert kinds, f"this router does not read {document['kind']}s"
        key = key if kinds[0].resource.namespaced else key._replace(namespace="")
        return [(table.caches[routed.name], key, routed.parse) for routed in kinds]


class RouterProcess(RouterClient):
    def __init__(self, process, session, stdout, stderr):
        self.process = process
        self.session = session
        self._stdout, self._stderr = stdout, stderr

    @property
    def stdout(self):
        return self._stdout.read_text()

    @property
    def stderr(self):
        return self._stderr.read_text()

    async def wait_for_log(self, pattern):
        def search_log():
            match = re.search(pattern, self.stderr)
            assert match or self.process.returncode is None, f"the process exited:\n{self.stderr}"
            return match

        return await wait_until(search_log, timeout=60)

    async def wait_until_ready(self):
        await self.wait_for_log("ready, with")

    async def stop(self, signal_number=signal.SIGKILL):
        """Send a signal, and return the exit code."""
        with suppress(ProcessLookupError):
            self.process.send_signal(signal_number)
        return await self.process.wait()


class Routers:
    """Starts routers, and stops them all at the end of `async with`."""

    def __init__(self, directory):
        self._directory = directory
        self._file_counter = count()
        self._stack = AsyncExitStack()

    async def start(
        self, *documents, config=None, environment=None, create_source=None, **settings
    ):
        """Start a router in this process. `config` is a path or a dict. `settings` go to Settings.

        `create_source(runtime)` returns a source to use instead of `documents`. The router may
        then not be ready yet.
        """
        log = self._create_file("access.log")
        if isinstance(config, dict):
            text, config = json.dumps(config), self._create_file("config.yaml")
            config.write_text(text)
        log_environment = {"ACCESS_LOG_OUTPUT": str(log), "ACCESS_LOG_FORMAT": "json"}
        ports = {"port": 0, "metrics_port": 0, "debug_port": 0}
        runtime = RouterRuntime(
            Settings(
                config=config, environment=log_environment | (environment or {}), **ports | settings
            )
        )
        source = create_source(runtime) if create_source else _ManualSource(runtime.table)
        started = asyncio.Event()

        async def serve():
            async with runtime.serve(source):
                started.set()
                await asyncio.Future()

        task = asyncio.create_task(serve())
        self._stack.push_async_callback(_cancel_task, task)
        await wait_until(lambda: started.is_set() or task.done())
        if task.done():
            task.result()
        router = LocalRouter(runtime, self._session, log)
        router.url, router.debug_url = runtime.url, runtime.debug_url
        router.metrics_url = runtime.url.rpartition(":")[0].replace("https", "http")
        router.metrics_url += f":{runtime.metrics_port}/metrics"
        if not create_source:
            await router.apply(*documents)
            source.synced.set()
            await wait_until(lambda: runtime.router.listener.is_ready)
        return router

    async def spawn(self, *arguments, environment=None, ready=True, program=None):
        """Run `inferlane ARGUMENTS` on free ports. `program` replaces this checkout's command."""
        stdout, stderr = self._create_file("stdout"), self._create_file("stderr")
        command, *rest = map(str, arguments)
        ports = ("--port=0", "--metrics-port=0", "--debug-port=0")
        with stdout.open("w") as out, stderr.open("w") as err:
            process = await asyncio.create_subprocess_exec(
                *([program] if program else [sys.executable, "-m", "router"]),
                *(command, "--host=127.0.0.1", *ports, *rest),
                cwd=self._directory if program else ROOT,
                env=os.environ | (environment or {}),
                stdout=out,
                stderr=err,
            )
        router = RouterProcess(process, self._session, stdout, stderr)
        self._stack.push_async_callback(router.stop)
        listening = await router.wait_for_log(
            r"listening on (\S+), metrics on port (\d+), .* (\S+)\n"
        )
        router.url, router.metrics_url = listening[1], f"http://127.0.0.1:{listening[2]}/metrics"
        router.debug_url = listening[3]
        if ready:
            await router.wait_until_ready()
        return router

    def _create_file(self, name):
        path = self._directory / f"router-{next(self._file_counter)}-{name}"
        path.touch()
        return path

    async def __aenter__(self):
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        return self

    async def __aexit__(self, *error):
        await self._session.close()
        await self._stack.aclose()


async def _cancel_task(task):
    if not task.done() or not isinstance(task.exception(), ValueError):
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


@pytest.fixture
async def routers(tmp_path_factory):
    async with Routers(tmp_path_factory.mktemp("routers")) as started:
        yield started
