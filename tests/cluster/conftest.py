import pytest

from testkit.api_proxy import ApiProxy


@pytest.fixture
async def front(cluster):
    async with ApiProxy(cluster) as front:
        yield front
