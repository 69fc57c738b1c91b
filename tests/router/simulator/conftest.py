import aiohttp
import pytest


@pytest.fixture
async def http():
    async with aiohttp.ClientSession() as session:
        yield session


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.plain_only)
