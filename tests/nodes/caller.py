"""A caller that uses only the standard library, as a user's test might."""

import json
from urllib.request import Request, urlopen

from surefill.devnet import Devnet
from surefill.devnet.services import run_service
from tests.support.trades import Trade


def send_request(executor, path, body=None):
    request = Request(
        executor.url + path, body and json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urlopen(request) as reply:
        return json.load(reply)


def is_successful(executor, path, body):
    """Post `body` until its status is not `timeout`, and return whether it is `success`.

    The fixture's wait is short, so a loaded machine may need several posts.
    """
    replies = (send_request(executor, path, body)["receipt_status"] for _ in range(20))
    return next(status for status in replies if status != "timeout") == "success"


def assert_settles_in(directory):
    """Start an executor with only the settings in the devnet `directory`, and settle one trade."""
    trade = Trade.create_signed(Devnet.load(directory / "devnet.json"))
    with run_service("executor", directory, {}) as executor:
        executor.wait_until_serving()
        assert is_successful(executor, "/execute", trade.body)
    assert trade.count_fills() == 1
