"""Deploy the reference venue and a Batcher on a development chain, and fund traders."""

from dataclasses import fields, replace

from surefill.deploy import build_batcher_code
from surefill.devnet.chain import DevChain, derive_address
from surefill.devnet.venue import ASSET, FEE_SUBACCOUNT, QUOTE, Devnet, Trader
from surefill_contracts.batcher import Version
from surefill_contracts.compiled import load_artifact
from surefill_contracts.derive.match import VERIFY_AND_MATCH
from surefill_infra.evm.values import ONE, keccak, to_hex

BASE_BALANCE = 10**12 * ONE
QUOTE_BALANCE = 10**18 * ONE
_TRADERS_PER_TRANSACTION = 150


def deploy_venue(
    chain: DevChain, *, traders: int = 8, extras: bool = False, batcher_version: Version = Version.SECOND
) -> Devnet:
    """Deploy the venue on `chain`. `extras` adds a withdrawal module and an ERC-20 token."""
    venue, owner = load_artifact("Matching"), derive_address(chain.owner_key)
    senders = [derive_address(key) for key in chain.executor_keys]
    matching = chain.deploy(venue.encode_deployment())
    module = chain.deploy(load_artifact("TradeModule").encode_deployment(matching))
    if batcher_version is Version.FIRST:
        batcher = chain.deploy(load_artifact("Batcher-0.1.0").encode_deployment(matching, owner, senders))
    else:
        batcher = chain.deploy(build_batcher_code(owner, senders, [(matching, VERIFY_AND_MATCH)]))
    chain.transact(matching, venue.encode_call("setUp", module, [*senders, batcher]))
    funded = tuple(map(_build_trader, range(traders)))
    balances = [(ASSET, BASE_BALANCE), (QUOTE, QUOTE_BALANCE)]
    for start in range(0, traders, _TRADERS_PER_TRANSACTION):
        owners = [trader.address for trader in funded[start : start + _TRADERS_PER_TRANSACTION]]
        chain.transact(matching, venue.encode_call("createSubaccounts", owners, balances))
    if chain.is_scriptable:
        for trader in funded:
            chain.rpc("hardhat_setBalance", trader.address, hex(100 * ONE))
    net = Devnet(
        **{field.name: getattr(chain, field.name) for field in fields(DevChain)},
        matching=matching,
        trade_module=module,
        batcher=batcher,
        asset=ASSET,
        sub_id=0,
        traders=funded,
    )
    if extras:
        return replace(net, withdrawal_module=net.add_withdrawal_module(), token=net.add_token())
    return net


def _build_trader(index: int) -> Trader:
    key = to_hex(keccak(f"surefill devnet trader {index}".encode()))
    return Trader(key, derive_address(key), FEE_SUBACCOUNT + 1 + index)
