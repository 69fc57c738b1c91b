"""Tests of the debug page. They share one browser, and therefore one event loop."""

import asyncio
import json
import re

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from testkit.debian import find_chromium
from testkit.engine import EngineFactory, ErrorStatus, Hang
from testkit.gateway import build_gateway, build_gateway_class, build_listener
from testkit.manifests import build_model_route, build_model_server
from testkit.processes import reserve_ports
from testkit.router import Routers, build_backend_manifests, build_chat_body, build_ready_pod
from testkit.wait import wait_until

MARKUP = "<img src=x onerror=document.title='taken'><b>bold</b>"
NON_EMPTY_PATH = re.compile("^M")
SLOW_WATCHDOG_SPEED = 0.001
FAST_SCRAPES = {"METRICS_SCRAPE_INTERVAL": "100ms"}
# The page waits 1 to 5 s between its polls.
CAP_TIMERS_SCRIPT = "{ const set = setTimeout; setTimeout = (f, ms) => set(f, Math.min(ms, 250)) }"

# The first run may have to install Chromium.
pytestmark = [pytest.mark.timeout(600), pytest.mark.asyncio(loop_scope="module")]
fixture = pytest_asyncio.fixture(loop_scope="module")


@pytest_asyncio.fixture(loop_scope="module", scope="module")
async def browser_context():
    expect.set_options(timeout=30_000)
    executable = find_chromium()
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=executable)
        context = await browser.new_context(viewport={"width": 1280, "height": 720})
        await context.add_init_script(CAP_TIMERS_SCRIPT)
        yield context
        await browser.close()


@fixture
async def page(browser_context):
    """Fails the test if a script fails, or if anything is fetched from another origin."""
    page, errors = await browser_context.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda m: "Content Security Policy" in m.text and errors.append(m.text))
    yield page
    await page.close()
    assert errors == []


@fixture
async def engines():
    async with EngineFactory() as started:
        yield started


@fixture
async def routers(tmp_path):
    async with Routers(tmp_path) as started:
        yield started


def locate_row(page, table, name):
    return page.locator(f"#{table} tbody", has=page.get_by_role("link", name=name, exact=True))


async def submit_form(page):
    await page.get_by_role("button", name="Explain").click()
    return page.locator(".verdict")


async def test_page_updates_live_and_explains_request(page, engines, tmp_path):
    async with Routers(tmp_path) as routers:
        router = await routers.start(
            *build_backend_manifests("demo", *await engines.start_pods(2, step=0.001))
        )
        await page.goto(router.debug_url)
        await expect(page.locator("#summary")).to_contain_text("2/2 pods ready")

        await expect(page.get_by_label("Listener's port")).to_be_hidden()
        await router.send_chat(stream=True)
        await expect(page.locator("#latency .chart > svg > .first")).to_have_attribute(
            "d", NON_EMPTY_PATH
        )
        await router.apply(build_model_server("cold"))
        await expect(page.locator("#servers tbody").first).to_contain_text("No pod matches")
        await page.get_by_label("Filter").fill("demo-1")
        await expect(page.locator("#pods tbody")).to_have_count(1)

        await page.get_by_role("button", name="Explain").click()
        await expect(page.locator(".verdict")).to_contain_text(
            "The request would be routed to pod demo-"
        )
        await expect(page.locator(".target tbody")).to_have_count(2)
        await page.get_by_label("Headers").fill("nonsense")
        await page.get_by_role("button", name="Explain").click()
        await expect(page.locator(".verdict")).to_contain_text("is not a header")
    await expect(page.locator("#state")).to_have_text("unreachable")


async def test_markup_in_names_is_escaped(page, routers):
    rules = [{"name": MARKUP, "targetModels": [{"modelServerName": MARKUP}]}]
    router = await routers.start(
        build_model_route("a", modelName=MARKUP, rules=rules),
        build_model_server("b", model=MARKUP),
        build_gateway_class(),
        build_gateway("c", build_listener("d", 1, protocol=MARKUP)),
        enable_gateway_api=True,
        port=reserve_ports(1)[0],
    )
    await page.goto(router.debug_url)
    await expect(page.locator("[name=model]")).to_have_value(MARKUP)
    await page.get_by_role("button", name="Explain").click()
    for section in ("#routes", "#servers", "#others", "#result"):
        await expect(page.locator(section)).to_contain_text(MARKUP)
    assert await page.locator("img").count() == 0
    assert (await page.title()).endswith("inferlane")


async def test_form_explains_complete_request_body(page, engines, routers):
    router = await routers.start(
        *build_backend_manifests("a"), *build_backend_manifests("demo", await engines.start())
    )
    await page.goto(router.debug_url)
    await expect(page.locator("[name=model]")).to_have_value("a")
    body = json.dumps(build_chat_body("demo"), indent=2)
    await page.get_by_label("Prompt").fill(body)
    await expect(page.get_by_label("JSON body")).to_have_value(body)
    await expect(await submit_form(page)).to_contain_text(
        "The request would be routed to pod demo-0"
    )

    await page.get_by_label("Path").fill("/v1/load_lora_adapter")
    await expect(page.locator("#result-time")).to_contain_text("The form has changed")
    await expect(await submit_form(page)).to_contain_text("404: '/v1/load_lora_adapter' is not")
    await page.get_by_label("Path").fill("/v1/chat/completions")
    await page.get_by_label("JSON body").fill(body[:-1])
    error_message = (await router.post("/v1/chat/completions", data=body[:-1])).error["message"]
    await expect(await submit_form(page)).to_have_text(f"400: {error_message}.")
    await expect(page.locator(".verdict.bad")).to_be_visible()

    await page.evaluate("() => { const now = Date.now; Date.now = () => now() + 3 * 3600e3 }")
    await expect(page.locator("#result-time")).to_contain_text("3 h ago. Press Explain to refresh")


async def test_dead_engines_propagate_to_servers_and_routes(page, engines, routers):
    pods = await engines.start_pods(3)
    router = await routers.start(*build_backend_manifests("demo", *pods), environment=FAST_SCRAPES)
    await page.goto(router.debug_url)
    await expect(page.locator("#state")).to_have_text("ready")
    for dead, ready, reason in (pods[:1], "2/3", "Degraded"), (pods[1:], "0/3", "Failing"):
        for pod in dead:
            await pod.kill()
        await expect(page.locator("#summary")).to_contain_text(f"{ready} pods ready")
        await expect(locate_row(page, "servers", "default/demo")).to_contain_text(reason + ready)
        await expect(locate_row(page, "routes", "default/demo")).to_contain_text(reason)
        await expect(page.locator("#state")).to_have_text("needs attention")
    await expect(await submit_form(page)).to_contain_text(
        "No pod of ModelServer default/demo is reachable"
    )
    await expect(page.locator("#attention").get_by_text("Server default/demo:")).to_have_count(0)
    await expect(page.locator(".column .good, header .good, .verdict.good")).to_have_count(0)


async def test_hung_and_failing_pods_show_their_cause(page, engines, routers, monkeypatch):
    monkeypatch.setattr("router.engines.sources.scrape._TIMEOUT", 0.5)
    faults = {
        "frozen": Hang(),
        "locked": ErrorStatus(401),
        "broken": ErrorStatus(500),
        "mixed": ErrorStatus(500),
    }
    started = {name: await engines.start() for name in faults}
    documents = [
        d for name, e in started.items() for d in build_backend_manifests(name, e, model="demo")
    ]
    healthy_engine = await engines.start("127.0.0.2", started["mixed"].port)
    documents.append(build_ready_pod("mixed-1", {"app": "mixed"}, healthy_engine.host))
    router = await routers.start(*documents, environment=FAST_SCRAPES, base_ejection_seconds=600.0)
    for name, fault in faults.items():
        started[name].inject_fault(fault, polls=name == "frozen")
    for index in range(3):
        assert (await router.send_chat("locked", f"{index}")).status == 401
        assert (await router.send_chat("broken", f"{index}")).status == 500

    async def is_any_ejected():
        await router.send_chat("mixed", str(len(healthy_engine.requests)) * 100)
        return any(engine.is_ejected for engine in router.app.fleet.engines)

    await wait_until(is_any_ejected)
    await page.goto(router.debug_url)
    for name, pattern in {
        "frozen": "Failing.*no response within 0.5s",
        "locked": "Errors.*100%.*last error: HTTP 401",
        "broken": "Failing.*100%.*HTTP 500",
        "mixed": "Ejected.*HTTP 500",
    }.items():
        await expect(locate_row(page, "pods", f"default/{name}-0")).to_contain_text(
            re.compile(pattern)
        )
    await expect(page.locator("#servers .good, #routes .good")).to_have_count(0)


async def test_slow_pod_shows_reason_and_ttft(page, engines, routers):
    fast, slow = await engines.start_pods(2)
    router = await routers.start(*build_backend_manifests("demo", fast, slow))
    # TTFTs are injected, because measured ones depend on the load of the machine.
    for engine in router.app.fleet.engines:
        seconds = 0.4 if engine.endpoint.host == slow.host else 0.04
        for _ in range(9):
            engine.activity.stats.record_response(router.app.fleet.clock(), seconds)
    await page.goto(router.debug_url)
    await expect(page.locator("#pods tbody").first).to_contain_text(
        re.compile("demo-1.*Slow.*400 ms0%.*TTFT is 400ms; the peer median is 40ms")
    )
    await expect(locate_row(page, "pods", "default/demo-0")).to_contain_text(
        re.compile("Ready.*40 ms0%")
    )
    await expect(page.locator("#attention")).to_contain_text("Pod default/demo-1: TTFT is 400ms")

    next(
        e for e in router.app.fleet.engines if e.endpoint.host == fast.host
    ).decode_latency.ratio = 8.0
    await expect(locate_row(page, "pods", "default/demo-0")).to_contain_text(
        "decode is about 8 times"
    )


async def test_large_fleet_lists_unhealthy_first_and_supports_sort_and_filter(
    page, engines, routers
):
    healthy, dead, busy = await engines.start_pods(3)
    await dead.kill()
    busy.inject_fault(Hang())
    long_name = "llama-3-1-70b-instruct-7d9f8b6c54-x2k9p"
    documents = []
    for index in range(50):
        name = f"team-{index}"
        documents += (
            build_model_route(name, f"pool-{index}"),
            build_model_server(f"pool-{index}", {"app": name}, healthy.port, model="demo"),
        )
        hosts = {f"p{index}-{n}": healthy.host for n in range(4)}
        hosts = {"zz-busy": busy.host} if index == 49 else hosts
        hosts |= {long_name: dead.host} if index == 48 else {}
        documents += (build_ready_pod(pod, {"app": name}, host) for pod, host in hosts.items())
    for document in documents:
        document["metadata"]["namespace"] = "inference"
    router = await routers.start(*documents, watchdog_timeout_divisor=SLOW_WATCHDOG_SPEED)
    pending_request = asyncio.create_task(router.send_chat("team-49"))
    await page.goto(router.debug_url)

    names = page.locator("#pods td.name a")
    await expect(names.first).to_have_text(f"inference/{long_name}")
    await expect(names.nth(1)).to_have_text("inference/zz-busy")
    await expect(names).to_have_count(10)
    for element in (
        page.locator("#attention").get_by_text(long_name),
        page.locator("#pods tbody").first,
        page.get_by_role("button", name="Cache hits"),
        page.get_by_role("button", name="Explain"),
    ):
        await expect(element).to_be_in_viewport(ratio=1)

    sort = page.locator("#pods").get_by_role("button", name="Name")
    await sort.focus()
    for order, first in ("ascending", long_name), ("descending", "zz-busy"):
        await page.keyboard.press("Enter")
        await expect(page.locator("#pods th").first).to_have_attribute("aria-sort", order)
        await expect(names.first).to_have_text(f"inference/{first}")
    await expect(sort).to_be_focused()
    await page.locator("#pods").get_by_role("button", name="Show more").click()
    await expect(names).to_have_count(110)

    await page.locator("#routes").get_by_role("link", name="inference/team-1", exact=True).click()
    await expect(names).to_have_text([f"inference/p1-{n}" for n in (3, 2, 1, 0)])
    await page.keyboard.press("/")
    await page.keyboard.press("Control+a")
    await page.keyboard.type("x2k9p")
    await expect(page.locator("#routes td.name")).to_have_text(["inference/team-48"])

    overflow_script = """() => [document.documentElement, ...document.querySelectorAll("section")]
        .filter((node) => node.scrollWidth > node.clientWidth).map((node) => node.id)"""
    for width in (1280, 380):
        await page.set_viewport_size({"width": width, "height": 720})

        async def has_no_overflow():
            return not await page.evaluate(overflow_script)

        await wait_until(has_no_overflow)
    busy.clear_faults()
    await pending_request


async def test_text_selection_pauses_table_updates(page, engines, routers):
    router = await routers.start(*build_backend_manifests("demo", await engines.start()))
    await page.goto(router.debug_url)
    await page.locator("#servers .status .badge").select_text()
    await router.apply(build_model_server("new"))
    await expect(page.locator("#summary")).to_contain_text("1/2 servers")
    await expect(page.locator("#servers .paused")).to_be_visible()
    await expect(page.locator("#pods .paused")).to_be_hidden()
    assert await page.evaluate("getSelection().toString()") == "Ready"
    await page.locator("h1").click()
    await expect(page.locator("#servers tbody")).to_have_count(2)
    await expect(page.locator("#servers .paused")).to_be_hidden()


async def test_charts_show_open_streams_and_failures(page, engines, routers):
    engine = await engines.start()
    engine.inject_fault(Hang(after_events=2))
    router = await routers.start(
        *build_backend_manifests("demo", engine), watchdog_timeout_divisor=SLOW_WATCHDOG_SPEED
    )
    streams = await asyncio.gather(*(router.open_stream() for _ in range(22)))
    await page.goto(router.debug_url)
    await expect(page.locator("#traffic .legend")).to_contain_text("22in flight")
    await expect(page.locator("#latency .chart > svg > .first")).to_have_attribute(
        "d", NON_EMPTY_PATH
    )

    async def has_all_requests():
        async with router.session.get(f"{router.debug_url}/debug/traffic") as response:
            return sum(sample["requestsPerSecond"] for sample in await response.json()) == 22 / 2

    await wait_until(has_all_requests)
    await expect(page.locator("#state")).to_have_text("ready")
    for stream in streams:
        stream.close()

    for _ in range(5):
        await router.send_chat("absent")
    await expect(page.locator("#attention")).to_contain_text("no ModelRoute serves model 'absent'")
    await expect(page.locator("#state")).to_have_text("needs attention")
    on_top = page.locator("#traffic .chart > svg > path").last
    await expect(on_top).to_have_class("line alarm")
    await expect(on_top).to_have_attribute("d", NON_EMPTY_PATH)
