"""A devnet, its services, and the command line as a real process."""

import json
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote
from urllib.request import Request, urlopen

from surefill.devnet import devnet, mining
from surefill.devnet.services import Service
from surefill.node import Node
from tests.support.chain import GWEI
from tests.support.forked import fork_command
from tests.support.ports import reserve_port
from tests.support.service import OPERATOR, OPERATOR_TOKEN, build_environment
from tests.support.trades import Trade
from tests.support.waiting import TIMEOUT_S

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@dataclass
class CommandResult:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def run_surefill(*args, cwd, typed="", **settings):
    with tempfile.TemporaryDirectory() as directory:
        stdin_file, out, err = (Path(directory, name) for name in ("in", "out", "err"))
        stdin_file.write_text(typed)
        files = {"input_file": stdin_file, "log_file": out, "error_file": err}
        with fork_command(list(map(str, args)), cwd=cwd, env=build_environment(settings), **files) as process:
            process.join()
        result = CommandResult(process.returncode, out.read_text(), err.read_text())
    assert "Traceback" not in result.err, result.err
    return result


def poll_until(check):
    deadline = time.monotonic() + TIMEOUT_S
    while not (value := check()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.03)
    return value


class Deployment(ExitStack):
    """Runs commands in the services' directory, where they find the stores."""

    def __init__(self, directory):
        super().__init__()
        self.directory, self.services, self.has_matcher = directory, {}, False
        self.net = self.enter_context(devnet(directory))
        self.unreachable_url = f"http://127.0.0.1:{self.enter_context(reserve_port())}"

    def start(self, *names, **settings):
        self.has_matcher |= "matcher" in names
        for name in names:
            defaults = {
                "OPERATOR_TOKENS": f"{OPERATOR}:{OPERATOR_TOKEN}",
                "EXECUTOR_URL": self.get_url("executor"),
            }
            port, log_file = self.enter_context(reserve_port()), self.directory / f"{name}.log"
            env = build_environment(defaults | settings | {"PORT": port})
            process = self.enter_context(fork_command([name], cwd=self.directory, env=env, log_file=log_file))
            self.services[name] = Service(name, port, log_file, process)
        for name in names:
            self.services[name].wait_until_serving()
        return self

    def kill(self, *names):
        for name in names:
            process = self.services.pop(name).process
            process.kill()
            process.join()

    def get_url(self, name):
        return self.services[name].url if name in self.services else self.unreachable_url

    def run(self, *args, **options):
        defaults = {
            "cwd": self.directory,
            "EXECUTOR_URL": self.get_url("executor"),
            "MATCHER_URL": self.get_url("matcher") if self.has_matcher else "none",
            "OPERATOR_TOKEN": OPERATOR_TOKEN,
        }
        return run_surefill(*args, **defaults | options)

    def send_request(self, path, body=None, service="executor"):
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {OPERATOR_TOKEN}"}
        with urlopen(Request(self.get_url(service) + path, data, headers)) as reply:
            return json.load(reply)

    def get_settlement(self, id):
        return self.send_request(f"/v1/settlements/{quote(id, safe='')}")

    def get_reservations(self):
        return self.send_request("/v1/reservations", service="matcher")["reservations"]

    def wait_for_state(self, id, state):
        return poll_until(lambda: (record := self.get_settlement(id))["state"] == state and record)

    def submit_trade(self, **fields):
        trade = Trade.create_signed(self.net)
        return trade, self.submit_settlement(trade.body | fields)

    def submit_settlement(self, request):
        """Post a trade, call or action, and return its record once Anvil has its transaction."""
        self.send_request("/v1/settlements", {"settlements": [request]})
        tx_hash = poll_until(lambda: self.get_settlement(request["id"])["tx_hash"])
        poll_until(lambda: self.net.rpc("eth_getTransactionByHash", tx_hash))
        return self.get_settlement(request["id"])

    def settle_trade(self, **fields):
        trade, record = self.submit_trade(**fields)
        return trade, self.wait_for_state(record["id"], "success")

    def place_order(self, trader, *, is_bid, nonce, price, amount):
        action, signature = self.net.sign_order(
            self.net.traders[trader], is_bid=is_bid, nonce=nonce, price=price, amount=amount
        )
        body = {"action_json": action.model_dump(mode="json"), "signature": f"0x{signature.hex()}"}
        return self.send_request("/v1/orders", body, "matcher")["order"]

    def front_run(self, to, data):
        """Send the owner's transaction with a tip that puts it first in the next block."""
        self.net.node.send_transaction(self.net.owner_key, to, data, tip_wei=1000 * GWEI)

    def pause_mining(self):
        return mining.pause_mining(Node(self.net.rpc_url))


@contextmanager
def start_deployment(directory, *services, **settings):
    with Deployment(directory) as deployment:
        yield deployment.start(*services, **settings)
