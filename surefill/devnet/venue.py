"""The reference venue on a running chain. Prices and amounts are integers with 18 decimals."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from surefill.deploy import build_batcher_code
from surefill.devnet.chain import DevChain, DevnetError, derive_address
from surefill_contracts.compiled import load_artifact
from surefill_contracts.derive import calldata, eip712
from surefill_contracts.derive.match import VERIFY_AND_MATCH, Action, FillDetail, Match, OrderData, TradeData
from surefill_infra.evm import words
from surefill_infra.evm.signing import Key
from surefill_infra.evm.values import ONE, from_hex, keccak, to_hex

MARKET = "BASE-QUOTE"
ASSET = to_hex(keccak(b"BASE")[12:])
"""The venue keeps all balances itself, so an asset is only a name."""
QUOTE = "0x" + "00" * 20
FEE_SUBACCOUNT = 1
FAR_FUTURE = 4102444800  # The year 2100.

_PRIORITY_TIP_WEI = 100 * 10**9

SignedOrder = tuple[Action, bytes]


@dataclass(frozen=True)
class Trader:
    key: str
    address: str
    subaccount_id: int

    @cached_property
    def signer(self) -> Key:
        return Key(from_hex(self.key))


@dataclass(frozen=True, kw_only=True)
class Devnet(DevChain):
    """The fields of `devnet.json`.

    On Anvil and Hardhat the setters write storage, so they act at once and mine no block. On geth each is a
    transaction of the owner's.
    """

    matching: str
    trade_module: str
    batcher: str
    asset: str
    sub_id: int
    traders: tuple[Trader, ...]
    withdrawal_module: str | None = None
    token: str | None = None
    """This and the withdrawal module are deployed only with `extras`."""

    @staticmethod
    def load(file: Path) -> "Devnet":
        return _build_type_adapter().validate_json(file.read_bytes())

    def save(self, file: Path) -> None:
        file.write_bytes(_build_type_adapter().dump_json(self, indent=2) + b"\n")

    def settings(self) -> dict[str, object]:
        venue = {"MATCHING_ADDRESS": self.matching, "TRADE_MODULE_ADDRESS": self.trade_module}
        actions = {"ACTION_MODULES": self.withdrawal_module} if self.withdrawal_module else {}
        return {**super().settings(), **venue, **actions}

    def filled(self, owner: str, nonce: int, module: str | None = None) -> int:
        return self.call_uint(module or self.trade_module, calldata.encode_filled(owner, nonce))

    def balance(self, subaccount: int, asset: str, sub_id: int = 0) -> int:
        """Return a balance. `asset` is "base", "quote", or the address of another market's asset."""
        return self._call_matching("balanceOf", subaccount, self._resolve_asset(asset), sub_id)

    def position(self, subaccount: int, asset: str, sub_id: int = 0) -> int:
        """Return the position in a margined market. A short position is negative."""
        return int.from_bytes(
            words.encode_uint(self._call_matching("positionOf", subaccount, asset, sub_id)), signed=True
        )

    def set_balance(self, subaccount: int, asset: str, amount: int, sub_id: int = 0) -> None:
        self._set_variable(
            "Matching", "balanceOf", "setBalance", subaccount, self._resolve_asset(asset), sub_id, amount
        )

    def set_burn(self, gas: int) -> None:
        """Add `gas` to the cost of each fill."""
        self._set_variable("TradeModule", "burnPerFill", "setBurnPerFill", gas)

    def set_trade_executor(self, address: str, allowed: bool) -> None:
        self._set_variable("Matching", "tradeExecutors", "setTradeExecutor", address, allowed)

    def register_session_key(self, signer: str, owner: str, expiry: int = FAR_FUTURE) -> None:
        """Let `signer` sign for `owner`. An `expiry` of 0 revokes the key."""
        if not self.is_scriptable:
            raise DevnetError("on this node, the owner must call setSessionKey(address,uint256) itself")
        self._write_storage("Matching", "sessionKeys", signer, owner, expiry)

    def create_subaccount(self, owner: str) -> int:
        """Create a subaccount with no balance, and return its id."""
        if not self.is_scriptable:
            return self.create_subaccounts([owner])[0]
        subaccount = self._call_matching("lastSubaccountId") + 1
        self._write_storage("Matching", "lastSubaccountId", subaccount)
        self._write_storage("Matching", "subAccountToOwner", subaccount, owner)
        return subaccount

    def create_subaccounts(self, owners: Sequence[str]) -> range:
        """Create a subaccount with no balance for each of `owners`. Mines a block for every 400."""
        first = self._call_matching("lastSubaccountId") + 1
        for start in range(0, len(owners), 400):
            self._transact_matching("createSubaccounts", owners[start : start + 400], [])
        return range(first, first + len(owners))

    def create_wallet(self, trader: Trader, creation: bytes | None = None) -> Trader:
        """Return a trader with the balances of `trader`, whose address is an ERC-1271 wallet of its key.

        Mines a block. `creation` replaces the wallet's creation code.
        """
        address = self.deploy(creation or load_artifact("Wallet").encode_deployment(trader.address))
        wallet = Trader(trader.key, address, self.create_subaccount(address))
        for asset in ("base", "quote"):
            self.set_balance(wallet.subaccount_id, asset, self.balance(trader.subaccount_id, asset))
        return wallet

    def add_trade_module(self) -> str:
        """Deploy and allow another trade module, on the same balances. Mines blocks."""
        return self._add_module("TradeModule")

    def add_batcher(self) -> str:
        """Deploy another Batcher for trades, with the same senders, and allow it. Mines a block."""
        senders = [derive_address(key) for key in self.executor_keys]
        functions = [(self.matching, VERIFY_AND_MATCH)]
        batcher = self.deploy(build_batcher_code(derive_address(self.owner_key), senders, functions))
        self.set_trade_executor(batcher, True)
        return batcher

    def add_withdrawal_module(self) -> str:
        return self._add_module("WithdrawalModule")

    def add_token(self) -> str:
        """Deploy an ERC-20 token, and mint a billion to each executor key and to the Batcher."""
        token = self.deploy(load_artifact("Token").encode_deployment())
        holders = [*map(derive_address, self.executor_keys), self.batcher]
        self.transact(token, load_artifact("Token").encode_call("mint", holders, 10**9 * ONE))
        return token

    def set_margined_market(
        self,
        name: str = "BASE-PERP",
        *,
        increment: int = ONE // 1000,
        mark_price: int = 100 * ONE,
        margin_rate: int = ONE // 10,
        open_interest_cap: int = 2**255,
    ) -> str:
        """Create or change a margined market, and return its asset. Mines blocks.

        An account's margin is its quote, less its debt, plus its base at half of the mark price.
        """
        asset = to_hex(keccak(name.encode())[12:])
        self._transact_matching("setCollateral", self.asset, mark_price // 2)
        self._transact_matching("setMarket", asset, (increment, mark_price, margin_rate, open_interest_cap))
        return asset

    def set_price_band(self, asset: str, low: int, high: int) -> None:
        """Make fills outside [low, high] revert. A `high` of 0 removes the band. Mines a block."""
        self._transact_matching("setPriceBand", asset, low, high)

    def set_feed_stale(self, asset: str, is_stale: bool) -> None:
        """Make the risk check of each holder of `asset` revert, in every market. Mines a block."""
        self._transact_matching("setFeedStale", asset, is_stale)

    def sign_action(
        self,
        trader: Trader,
        module: str,
        data: bytes,
        *,
        nonce: int,
        expiry: int = FAR_FUTURE,
        session_key: Key | None = None,
    ) -> SignedOrder:
        action = Action(
            subaccount_id=trader.subaccount_id,
            nonce=nonce,
            module=module,
            data=data,
            expiry=expiry,
            owner=trader.address,
            signer=session_key.address if session_key else trader.address,
        )
        digest = eip712.action_digest(eip712.domain_separator(self.chain_id, self.matching), action)
        return action, (session_key or trader.signer).sign(digest)

    def withdrawal(
        self, trader: Trader, module: str, amount: int, *, nonce: int, asset: str = "quote", **options: Any
    ) -> dict[str, Any]:
        """Return a signed withdrawal as a body for `POST /v1/actions`. `options` go to `sign_action`."""
        data = words.encode_address(self._resolve_asset(asset)) + words.encode_uint(amount)
        action, signature = self.sign_action(trader, module, data, nonce=nonce, **options)
        return {"actions": [action.model_dump(mode="json")], "signatures": [to_hex(signature)]}

    def sign_order(
        self,
        trader: Trader,
        *,
        nonce: int,
        price: int,
        amount: int,
        is_bid: bool,
        expiry: int = FAR_FUTURE,
        worst_fee: int = 0,
        session_key: Key | None = None,
        module: str | None = None,
        **other_terms: Any,
    ) -> SignedOrder:
        """Sign an order. `other_terms` may set `asset`, `sub_id` and `recipient_id`."""
        defaults: dict[str, Any] = {
            "asset": self.asset,
            "sub_id": self.sub_id,
            "recipient_id": trader.subaccount_id,
        }
        terms = TradeData(
            limit_price=price,
            desired_amount=amount,
            worst_fee=worst_fee,
            is_bid=is_bid,
            **defaults | other_terms,
        )
        return self.sign_action(
            trader,
            module or self.trade_module,
            terms.encode(),
            nonce=nonce,
            expiry=expiry,
            session_key=session_key,
        )

    def match(
        self,
        taker_order: SignedOrder,
        maker_orders: Sequence[SignedOrder],
        amount: int,
        *,
        price: int | None = None,
        taker_fee: int = 0,
        maker_fee: int = 0,
        manager_data: bytes = b"",
    ) -> Match:
        """Build a match that fills `amount` against each maker, by default at that maker's price."""
        fills = tuple(
            FillDetail(
                filled_account=maker.subaccount_id,
                amount_filled=amount,
                price=TradeData.decode(maker.data).limit_price if price is None else price,
                fee=maker_fee,
            )
            for maker, _ in maker_orders
        )
        actions, signatures = zip(taker_order, *maker_orders, strict=True)
        order_data = OrderData(
            taker_account=actions[0].subaccount_id,
            taker_fee=taker_fee,
            fill_details=fills,
            manager_data=manager_data,
        )
        return Match(actions=actions, signatures=signatures, order_data=order_data)

    def request(
        self, taker_order: SignedOrder, maker_orders: Sequence[SignedOrder], amount: int, **options: Any
    ) -> dict[str, Any]:
        """Return `match(...)` as a body for `POST /execute`."""
        taker, maker = taker_order[0], maker_orders[0][0]
        return {
            "market": MARKET,
            "asset_address": TradeData.decode(taker.data).asset,
            "module_address": taker.module,
            "maker_order_id": f"{maker.subaccount_id}-{maker.nonce}",
            "taker_order_id": f"{taker.subaccount_id}-{taker.nonce}",
            **self.match(taker_order, maker_orders, amount, **options).model_dump(mode="json"),
        }

    def _add_module(self, name: str) -> str:
        module = self.deploy(load_artifact(name).encode_deployment(self.matching))
        self._transact_matching("setAllowedModule", module, True)
        return module

    def _resolve_asset(self, asset: str) -> str:
        return {"base": self.asset, "quote": QUOTE}.get(asset, asset)

    def _call_matching(self, function: str, *args: object) -> int:
        return self.call_uint(self.matching, load_artifact("Matching").encode_call(function, *args))

    def _transact_matching(self, function: str, *args: object) -> None:
        self.transact(self.matching, load_artifact("Matching").encode_call(function, *args))

    def _get_address(self, contract: str) -> str:
        return self.matching if contract == "Matching" else self.trade_module

    def _set_variable(self, contract: str, variable: str, setter: str, *keys_and_value: int | str) -> None:
        if self.is_scriptable:
            self._write_storage(contract, variable, *keys_and_value)
            return
        # As a write to storage would, the change comes before the transactions that are in the pool.
        data = load_artifact(contract).encode_call(setter, *keys_and_value)
        tx_hash = self.node.send_transaction(
            self.owner_key, self._get_address(contract), data, tip_wei=_PRIORITY_TIP_WEI
        )
        self.node.wait_for_receipt(tx_hash, self.mine)

    def _write_storage(self, contract: str, variable: str, *keys_and_value: int | str) -> None:
        *keys, value = (
            words.encode_address(item) if isinstance(item, str) else words.encode_uint(item)
            for item in keys_and_value
        )
        slot = words.encode_uint(load_artifact(contract).slots[variable])
        for key in keys:
            slot = keccak(key + slot)
        self.rpc(
            "hardhat_setStorageAt", self._get_address(contract), hex(int.from_bytes(slot)), to_hex(value)
        )


@cache
def _build_type_adapter() -> TypeAdapter[Devnet]:
    return TypeAdapter(Devnet)
