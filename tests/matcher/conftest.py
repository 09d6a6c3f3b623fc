import pytest

from tests.matcher.running import RunningMatcher


@pytest.fixture
async def exchange(cluster):
    return await RunningMatcher.open(cluster)


@pytest.fixture
async def matcher_only(cluster):
    """A matcher whose executor has not been started."""
    return await RunningMatcher.open(cluster, with_executor=False)
