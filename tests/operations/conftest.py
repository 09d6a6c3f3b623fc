import pytest

from tests.operations.support import WebhookReceiver
from tests.support.chain import Chain


@pytest.fixture
def chain(net):
    return Chain(net)


@pytest.fixture
async def receiver():
    async with WebhookReceiver.open() as receiver:
        yield receiver
