import pytest

from testkit.controller import run_controllers
from testkit.kubelet import Kubelet


@pytest.fixture
async def kubelet(cluster):
    async with Kubelet(cluster) as running:
        yield running


@pytest.fixture
async def controllers(cluster):
    async with run_controllers(cluster) as metrics:
        yield metrics
