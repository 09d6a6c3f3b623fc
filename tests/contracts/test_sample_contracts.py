"""The contracts that other tests rely on behave as those tests assume."""

from surefill_contracts.batcher import Item, Status
from surefill_contracts.derive import calldata
from surefill_infra.evm import words
from surefill_infra.evm.values import ONE, keccak
from tests.contracts.chain import PRICE, build_item, call_contract, settle_batch, sign_order, simulate_batch
from tests.support.contracts import SampleContracts, create_gas_burning_wallet, create_gas_sensitive_wallet


def test_each_call_settles_in_a_batch_and_a_direct_duplicate_is_detected(net):
    contracts = SampleContracts.deploy(net)
    calls = contracts.build_all_calls()
    results = settle_batch(net, [Item(keccak(c.id.encode()), 400_000, c.data, c.to, c.value) for c in calls])
    assert [(result.status, c.count_fills()) for result, c in zip(results, calls, strict=True)] == [
        (Status.SETTLED, 1)
    ] * 5
    for c in calls:
        net.transact(c.to, c.data, key=net.executor_keys[0], value=c.value)
    assert [c.count_fills() for c in calls] == [2] * 5
    contracts.transact("token", "setReturnsFalse", True)
    assert [
        call_contract(net, c.to, c.data) for c in (contracts.build_payout(), contracts.build_transfer())
    ] == [words.encode_uint(False)] * 2


def test_the_wallets_detect_simulations_and_gas_limits(net):
    def build_batch(wallet, gas):
        taker = net.sign_order(wallet, nonce=1, price=PRICE, amount=ONE, is_bid=True)
        return [build_item(net, net.match(taker, [sign_order(net, 1, False)], ONE), gas)]

    burning, sensitive = (
        create_wallet(net, net.traders[0])
        for create_wallet in (create_gas_burning_wallet, create_gas_sensitive_wallet)
    )
    signature_check = calldata.encode_is_valid_signature(bytes(32), b"")
    for wallet in (burning, sensitive):
        assert (
            call_contract(net, wallet.address, signature_check, gas=hex(1_000_000))[:4] == signature_check[:4]
        )
    (simulated,) = simulate_batch(net, build_batch(burning, 0))
    assert simulated.status is Status.SETTLED and simulated.gas_used > 9_000_000
    assert settle_batch(net, build_batch(burning, 14_000_000))[0].status is Status.STARVED
    assert [simulate_batch(net, build_batch(sensitive, gas))[0].status for gas in (2_000_000, 900_000)] == [
        Status.REVERTED,
        Status.SETTLED,
    ]
