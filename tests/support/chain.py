"""Controls Anvil's mining, pool and reorgs."""

import asyncio
from contextlib import asynccontextmanager

from surefill_infra.evm.signing import Key
from surefill_infra.evm.transaction import Fees, UnsignedTransaction
from surefill_infra.evm.values import from_hex, to_hex
from tests.support.transactions import DecodedTransaction

GWEI = 10**9
FINALITY_BLOCKS = 65


def derive_address(key):
    return Key(from_hex(key)).address


class Chain:
    def __init__(self, net):
        self.net, self.rpc = net, net.rpc

    @property
    def head(self):
        return int(self.rpc("eth_blockNumber"), 16)

    def fetch_nonce(self, address):
        return int(self.rpc("eth_getTransactionCount", address, "latest"), 16)

    def fetch_receipt(self, tx_hash):
        return self.rpc("eth_getTransactionReceipt", tx_hash)

    def has_transaction(self, tx_hash):
        return self.rpc("eth_getTransactionByHash", tx_hash) is not None

    def pause_automine(self):
        """Mine blocks only on calls of `mine()`."""
        self.rpc("evm_setAutomine", False)

    def mine(self, blocks=1, *, base_fee=None):
        for _ in range(blocks):
            if base_fee is not None:
                self.rpc("anvil_setNextBlockBaseFeePerGas", hex(base_fee))
            self.rpc("evm_mine")

    @asynccontextmanager
    async def mine_in_background(self, *, interval_s=0.15, base_fee=None):
        async def produce_blocks():
            while True:
                self.mine(base_fee=base_fee)
                await asyncio.sleep(interval_s)

        producer = asyncio.create_task(produce_blocks())
        try:
            yield
        finally:
            producer.cancel()

    def reorg(self, from_block, *transactions):
        """Replace block `from_block` and all later blocks. The first new block holds `transactions`."""
        self.rpc(
            "anvil_reorg", self.head - from_block + 1, [[transaction.raw, 0] for transaction in transactions]
        )

    def sign(self, key, nonce, *, to=None, data=b"", gas=21_000, fee=200 * GWEI):
        """Sign a transaction outside the executor. The default is a zero-value transfer to the owner."""
        to = to or derive_address(self.net.owner_key)
        unsigned = UnsignedTransaction(
            chain_id=self.net.chain_id, nonce=nonce, to=to, data=data, gas=gas, fees=Fees(fee, fee)
        )
        return DecodedTransaction.parse(
            to_hex(unsigned.encode_signed(Key(from_hex(key)).sign(unsigned.compute_digest())))
        )

    def send(self, transaction):
        self.rpc("eth_sendRawTransaction", transaction.raw)
        return transaction

    def mine_only(self, transaction):
        """Mine one block that holds only this transaction."""
        self.pause_automine()
        self.rpc("anvil_dropAllTransactions")
        self.send(transaction)
        self.mine()
        assert self.fetch_receipt(transaction.hash)
        return transaction
