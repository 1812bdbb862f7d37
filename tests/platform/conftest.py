import aiohttp
import pytest

from tests.support.swarm import PATIENCE


@pytest.fixture
async def http(swarm):
    async with aiohttp.ClientSession(
        swarm.url,
        headers={"Authorization": f"Bearer {swarm.token}"},
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(PATIENCE),
    ) as session:
        yield session
