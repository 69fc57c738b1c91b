"""Fixtures for a real API server: one for each pytest worker, and a namespace for each test."""

import gc

import pytest
import uvloop

from testkit import tools
from testkit.cluster import Cluster
from testkit.control_plane import ControlPlane

pytest_plugins = [
    "testkit.background",
    "testkit.engine",
    "testkit.llama",
    "testkit.providers",
    "testkit.router",
    "testkit.chart",
    "testkit.controller",
    "testkit.table",
]


def pytest_asyncio_loop_factories():
    """Run async tests on uvloop, the event loop used in production."""
    return {"uvloop": uvloop.new_event_loop}


def pytest_sessionstart():
    gc.disable()


def pytest_collection_finish(session):
    # Imported objects are long-lived, and each full GC pass over them would stall the event loop.
    gc.freeze()
    gc.set_threshold(10_000, 10, 10)
    gc.enable()
    # Install missing programs now, so that the download does not count against a test's timeout.
    needs_tools = any("control_plane" in getattr(i, "fixturenames", ()) for i in session.items)
    if needs_tools and not session.config.option.collectonly:
        tools.install_missing()


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("control-plane")) as plane:
        yield plane


@pytest.fixture
async def cluster(control_plane):
    async with Cluster.open(control_plane) as cluster:
        yield cluster
        await cluster.clear()


@pytest.fixture
async def bare_cluster(tmp_path):
    """A private API server without CRDs, to kill or reconfigure. Startup takes seconds."""
    with ControlPlane(tmp_path / "control-plane") as plane:
        async with Cluster.open(plane, crds=False) as cluster:
            yield cluster
