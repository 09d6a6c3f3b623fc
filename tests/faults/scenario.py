"""Steps and assertions that the fault tests share."""

from collections.abc import Iterator
from dataclasses import dataclass

from tests.support.chain import Chain, derive_address
from tests.support.executor import Executor
from tests.support.node_proxy import NodeProxy
from tests.support.trades import Trade
from tests.support.waiting import wait_until

TERMINAL_STATES = {"success", "reverted", "dropped", "rejected", "released"}


def list_event_types(record):
    return [event["type"] for event in record["history"]]


def collect_terminal_states(record):
    """Return every terminal state that was ever reported in `record`."""
    return {event["state"] for event in record["history"]} & TERMINAL_STATES


def apply_to_fills(rule):
    """Return a `SEND` rule that applies `rule` to settlement transactions and forwards cancels."""

    async def filtered_rule(call, forward):
        return await (rule(call, forward) if call.sent.data else forward(call))

    return filtered_rule


@dataclass
class Scenario:
    executor: Executor
    node: NodeProxy
    chain: Chain
    request_stream: Iterator
    """Yields new requests, cycling through the settlement kinds."""

    @property
    def key(self):
        return self.chain.net.executor_keys[0]

    @property
    def sender(self):
        return derive_address(self.key)

    def create_trade(self, **terms):
        return Trade.create_signed(self.chain.net, **terms)

    def create_request(self, **terms):
        """Return a request of the next kind, or a trade if `terms` are given."""
        return self.create_trade(**terms) if terms else next(self.request_stream)

    def list_broadcasts(self, trade):
        """Return every broadcast that carried `trade`, including repeats."""
        return [sent for sent in self.node.sent if trade.marker in sent.data]

    def list_attempts(self, trade):
        return list(dict.fromkeys(self.list_broadcasts(trade)))

    async def submit(self, count):
        trades = [self.create_request() for _ in range(count)]
        await self.executor.submit(*(trade.body for trade in trades))
        return trades

    async def submit_until_broadcast(self, **terms):
        """Submit a new request, and return it with its first attempt once that has reached the proxy."""
        trade = self.create_request(**terms)
        await self.executor.submit(trade.body)
        return trade, (await wait_until(lambda: self.list_broadcasts(trade)))[0]

    async def submit_until_pooled(self, **terms):
        """Pause mining, submit a new request, and return it with its attempt once that is in Anvil's pool."""
        await self.mine_until_fenced()
        self.chain.pause_automine()
        trade, sent = await self.submit_until_broadcast(**terms)
        await wait_until(lambda: self.chain.has_transaction(sent.hash))
        return trade, sent

    async def submit_until_mined(self, **terms):
        """Submit and mine a new request, and return it with its success record. Mining stays paused."""
        trade, _ = await self.submit_until_pooled(**terms)
        self.chain.mine()
        return trade, await self.assert_settles(trade)

    async def mine_until_fenced(self):
        """Mine the no-ops of a restarted executor, which ends no failure and signs no call before them."""

        async def is_fenced():
            return await self.executor.has_read_history() or self.chain.mine()

        await wait_until(is_fenced)

    async def wait_for_chain_head(self):
        head = self.chain.head

        async def has_reached_head():
            return ((await self.executor.get_status())["head"] or 0) >= head

        await wait_until(has_reached_head)

    async def wait_for_alert(self, name, *, active=True):
        async def assert_alert_status():
            alerts = await self.executor.get_alerts()
            assert (name in alerts) == active
            return True

        await wait_until(assert_alert_status)

    async def assert_unresolved(self, trade):
        """Make the executor resolve `trade` now, and assert that it has never reported a terminal state."""
        await self.executor.resolve(id=trade.id)
        record = await self.executor.get_settlement(trade.id)
        assert record["state"] in ("pending", "uncertain") and not collect_terminal_states(record), record
        return record

    async def assert_settles(self, trade, *, nonces=1, corrected=False):
        """Wait for `trade` to succeed, and check its record against the chain and against every broadcast."""
        record = await self.executor.wait_for_state(trade.id, "success")
        receipt = self.chain.fetch_receipt(record["tx_hash"])
        assert trade.count_fills() == 1
        assert receipt["status"] == "0x1"
        assert (record["block_hash"], int(record["block_number"])) == (
            receipt["blockHash"],
            int(receipt["blockNumber"], 16),
        )
        assert corrected or collect_terminal_states(record) == {"success"}
        assert len({(sent.sender, sent.nonce) for sent in self.list_broadcasts(trade)}) <= nonces
        return record

    async def assert_all_settle(self, trades, **allowances):
        return [await self.assert_settles(trade, **allowances) for trade in trades]

    async def assert_fails(self, trade, state, **fields):
        record = await self.executor.wait_for_state(trade.id, state, **fields)
        assert trade.count_fills() == 0
        return record

    async def assert_still_settles(self):
        """Assert that a new settlement still settles."""
        async with self.chain.mine_in_background():
            await self.assert_all_settle(await self.submit(1))
