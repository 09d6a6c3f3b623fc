"""A settlement is dropped only once the transaction that used its nonce has been found."""

import pytest
from eth_account import Account

from surefill_infra.evm.values import to_hex
from tests.support import node_faults as faults
from tests.support.chain import GWEI
from tests.support.node_proxy import SEND
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.send_modes, pytest.mark.stores]


def mine_authorization(net, key, nonce):
    """Mine a foreign transaction whose EIP-7702 authorisation consumes `nonce` of `key`."""
    sponsor = Account.from_key(net.owner_key)
    authorization = Account.sign_authorization(
        {"chainId": net.chain_id, "address": "0x" + "00" * 20, "nonce": nonce}, key
    )
    transaction = {
        "chainId": net.chain_id,
        "nonce": int(net.rpc("eth_getTransactionCount", sponsor.address, "latest"), 16),
        "to": sponsor.address,
        "gas": 100_000,
        "maxFeePerGas": 10 * GWEI,
        "maxPriorityFeePerGas": GWEI,
        "authorizationList": [authorization],
    }
    tx_hash = net.rpc("eth_sendRawTransaction", to_hex(sponsor.sign_transaction(transaction).raw_transaction))
    net.rpc("evm_mine")
    return tx_hash


async def test_a_foreign_transaction_from_our_key_drops_only_the_settlement_at_its_nonce(scenario, chain):
    trade, sent = await scenario.submit_until_pooled()
    following, _ = await scenario.submit_until_pooled()
    competing_tx = chain.mine_only(chain.sign(scenario.key, sent.nonce))
    await scenario.assert_fails(trade, "dropped", reason="nonce_taken", replaced_by=competing_tx.hash)
    await scenario.wait_for_alert("foreign_transaction")
    async with chain.mine_in_background():
        await scenario.assert_settles(following)


async def test_a_nonce_used_externally_while_idle_is_skipped(scenario, chain):
    await scenario.submit_until_mined()
    chain.mine_only(chain.sign(scenario.key, 2))
    chain.mine_only(chain.sign(scenario.key, 3))
    await scenario.wait_for_chain_head()
    await scenario.assert_still_settles()
    await scenario.wait_for_alert("foreign_transaction")


@pytest.mark.parametrize("archive", [True, False], ids=["archive", "no-archive"])
@pytest.mark.slow
async def test_the_user_of_a_nonce_is_found_after_long_downtime(scenario, node, chain, executor, archive):
    filled, _ = await scenario.submit_until_pooled()
    displaced, sent = await scenario.submit_until_pooled()
    executor.kill()
    chain.mine_only(scenario.list_broadcasts(filled)[0])
    chain.mine(20)
    competing_tx = chain.mine_only(chain.sign(scenario.key, sent.nonce))
    chain.rpc("anvil_mine", 80 if archive else 400)
    if not archive:
        node.on(faults.STATE, faults.prune_state())
    await executor.start()
    async with chain.mine_in_background():
        await scenario.assert_settles(filled)
        await scenario.assert_fails(displaced, "dropped", replaced_by=competing_tx.hash)


async def test_an_eip_7702_authorisation_is_found_as_the_user_of_a_nonce(scenario, node, chain, net):
    chain.pause_automine()
    with node.on(SEND, faults.drop_transaction):
        trade, sent = await scenario.submit_until_broadcast()
        sponsor = mine_authorization(net, scenario.key, sent.nonce)
    await scenario.assert_fails(trade, "dropped", replaced_by=sponsor)
    await scenario.assert_still_settles()


async def test_an_external_replacement_of_our_call_is_adopted(scenario, chain):
    trade, sent = await scenario.submit_until_pooled()
    replacement = chain.mine_only(
        chain.sign(scenario.key, sent.nonce, to=sent.to, data=sent.data, gas=sent.gas)
    )
    record = await scenario.assert_settles(trade)
    assert record["tx_hash"] == replacement.hash
    assert {attempt["tx_hash"]: attempt["kind"] for attempt in record["attempts"]}[
        replacement.hash
    ] == "adopted"


@pytest.mark.settings(UNCERTAIN_AFTER_S=1)
async def test_a_used_nonce_is_uncertain_until_its_transaction_is_found(scenario, node, chain, executor):
    trade, sent = await scenario.submit_until_pooled()
    with node.on(faults.BLOCKS, faults.rewrite_result(lambda block: block | {"transactions": []})):
        with node.on(faults.RECEIPTS, faults.return_result(None)):
            competing_tx = chain.mine_only(chain.sign(scenario.key, sent.nonce))
            await executor.wait_for_state(trade.id, "uncertain")
            await scenario.assert_unresolved(trade)
        evidence = (await executor.resolve(tx_hash=sent.hash))["evidence"]
        assert (evidence["nonce_used"], evidence["nonce_user"]) == (True, None)
    await scenario.assert_fails(trade, "dropped", replaced_by=competing_tx.hash)


@pytest.mark.no_autostart
async def test_a_foreign_pooled_transaction_displaces_a_no_op_and_not_a_call(scenario, node, chain, executor):
    chain.pause_automine()
    unknown = chain.send(chain.sign(scenario.key, 0))
    await executor.start()
    [trade] = await scenario.submit(1)
    await wait_until(lambda: node.all_sent)
    assert not node.sent
    async with chain.mine_in_background():
        await scenario.assert_settles(trade)
    assert chain.fetch_receipt(unknown.hash)


@pytest.mark.parametrize("refused", [False, True], ids=["queued", "refused"])
async def test_a_gap_that_a_reorg_opens_below_our_nonce_is_filled(scenario, node, chain, refused):
    chain.mine_only(chain.sign(scenario.key, 1))
    trade, _ = await scenario.submit_until_pooled()
    if refused:
        node.on(SEND, faults.limit_pool_size(1))
    chain.rpc("anvil_dropAllTransactions")
    chain.reorg(chain.head)
    async with chain.mine_in_background():
        await scenario.assert_settles(trade)
