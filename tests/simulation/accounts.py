"""The accounts of the model chain, and its genesis state."""

from dataclasses import dataclass

from surefill_contracts import batcher
from surefill_contracts.derive import calldata as views
from surefill_contracts.derive.eip712 import action_digest
from surefill_contracts.derive.match import VERIFY_AND_MATCH, Action, TradeData
from surefill_infra.evm.signing import Key
from surefill_infra.evm.values import ONE
from tests.simulation import sample_contracts, venue
from tests.simulation.execution import BATCHER
from tests.simulation.venue import BASE, QUOTE


def _derive_key(number):
    return Key(number.to_bytes(32))


@dataclass(frozen=True)
class Trader:
    account: int
    owner: Key
    signer: Key
    funds: dict

    def sign_order(self, *, nonce, price, amount, is_bid, expiry):
        terms = TradeData(
            asset=BASE,
            sub_id=0,
            limit_price=price * ONE,
            desired_amount=amount * ONE,
            worst_fee=ONE,
            recipient_id=self.account,
            is_bid=is_bid,
        )
        action = Action(
            subaccount_id=self.account,
            nonce=nonce,
            module=venue.MODULE,
            data=terms.encode(),
            expiry=expiry,
            owner=self.owner.address,
            signer=self.signer.address,
        )
        return action, self.signer.sign(action_digest(venue.SEPARATOR, action))


_LARGE_FUNDS, _SMALL_FUNDS = {BASE: 1000 * ONE, QUOTE: 100_000 * ONE}, {BASE: 2 * ONE, QUOTE: 150 * ONE}

SENDER_SECRETS = [number.to_bytes(32).hex() for number in (101, 102)]
SENDERS = [_derive_key(number).address for number in (101, 102)]
CALLERS = [Trader(account, _derive_key(account), _derive_key(account), _LARGE_FUNDS) for account in (2, 3)]
"""They trade only through the executor. `TRADERS` trade through the matcher."""
DELEGATOR = Trader(4, _derive_key(4), _derive_key(40), _LARGE_FUNDS)
UNDERFUNDED = Trader(7, _derive_key(7), _derive_key(7), _SMALL_FUNDS)
TRADERS = [DELEGATOR, *(Trader(n, _derive_key(n), _derive_key(n), _LARGE_FUNDS) for n in (5, 6)), UNDERFUNDED]
SESSION_KEY = views.encode_session_keys(DELEGATOR.signer.address, DELEGATOR.owner.address)


def build_genesis_state(batcher_version):
    state = {
        views.encode_domain_separator(): int.from_bytes(venue.SEPARATOR),
        views.encode_allowed_modules(venue.MODULE): 1,
        batcher.encode_venue(): int(venue.MATCHING, 16),
        batcher.encode_version(): 2 if batcher_version == 2 else 0,
        views.encode_trade_executors(BATCHER): 1,
        SESSION_KEY: 2**40,
    }
    for to, function in ((venue.MATCHING, VERIFY_AND_MATCH), *sample_contracts.SELECTORS):
        state[batcher.encode_allowed(to, function)] = 1
    for sender in SENDERS:
        state[views.encode_trade_executors(sender)] = state[batcher.encode_senders(sender)] = 1
    for trader in (*CALLERS, *TRADERS):
        state[views.encode_subaccount_owner(trader.account)] = int(trader.owner.address, 16)
        state |= {
            venue.get_balance_key(trader.account, asset): amount for asset, amount in trader.funds.items()
        }
    return state
