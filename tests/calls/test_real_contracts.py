"""Safe 1.4.1 and EntryPoint 0.6, as their authors publish them on npm.

Both revert unless they get far more gas than they use, and Safe reports a failed payout by returning `false`.
"""

import asyncio
import json

import pytest
from eth_account import Account
from eth_account.messages import encode_defunct

from surefill.wire import CallRequest
from surefill_contracts import batcher
from surefill_contracts.compiled import load_artifact
from surefill_infra.evm.values import ONE, from_hex
from tests.commands.deployment import run_surefill
from tests.nodes.installed import install_contracts
from tests.support.chain import GWEI, Chain, derive_address

pytestmark = [pytest.mark.send_modes, pytest.mark.slow]

ZERO_ADDRESS = "0x" + "00" * 20
PAYEE = "0x" + "77" * 20
OWNER = Account.from_key(b"\x07" * 32)


@pytest.fixture(scope="module")
def safe_artifacts():
    return install_contracts("@safe-global/safe-contracts", "1.4.1-2") / "build/artifacts/contracts"


@pytest.fixture(scope="module")
def entry_point_artifacts():
    return install_contracts("@account-abstraction/contracts", "0.6.0") / "artifacts"


def load_contract(net, artifact_file, address=None):
    compiled = json.loads(artifact_file.read_text())
    return net.w3.eth.contract(address, abi=compiled["abi"], bytecode=compiled["bytecode"])


def deploy_contract(net, artifact_file, *args):
    address = net.deploy(from_hex(load_contract(net, artifact_file).constructor(*args).data_in_transaction))
    return load_contract(net, artifact_file, net.w3.to_checksum_address(address))


def deploy_token(net, holder, amount):
    compiled = load_artifact("Token")
    token = net.w3.eth.contract(
        net.w3.to_checksum_address(net.deploy(compiled.encode_deployment())), abi=compiled.abi
    )
    send_transaction(net, token.functions.mint([holder], amount))
    return token


def deploy_safe(net, artifacts):
    singleton = deploy_contract(net, artifacts / "Safe.sol/Safe.json")
    proxy = deploy_contract(net, artifacts / "proxies/SafeProxy.sol/SafeProxy.json", singleton.address)
    safe = net.w3.eth.contract(proxy.address, abi=singleton.abi)
    send_transaction(
        net, safe.functions.setup([OWNER.address], 1, ZERO_ADDRESS, b"", *[ZERO_ADDRESS] * 2, 0, ZERO_ADDRESS)
    )
    return safe


def encode_call(function):
    return from_hex(function._encode_transaction_data())


def send_transaction(net, function, value=0):
    assert net.transact(function.address.lower(), encode_call(function), value=value)["status"] == "0x1"


def sign_safe_transaction(safe, function, safe_tx_gas=0):
    fields = (function.address, 0, encode_call(function), 0, safe_tx_gas, 0, 0, ZERO_ADDRESS, ZERO_ADDRESS)
    digest = safe.functions.getTransactionHash(*fields, safe.functions.nonce().call()).call()
    return safe.functions.execTransaction(*fields, OWNER.unsafe_sign_hash(digest).signature)


def build_body(function, id):
    return CallRequest.of(function, id=id).model_dump(mode="json", exclude_none=True)


async def start_executor(cluster, abi_file, *functions):
    """Allow `functions` of one contract, with no `proof` or gas setting."""
    net, address = cluster.net, functions[0].address
    for function in functions:
        net.transact(
            net.batcher, batcher.encode_set_allowed(address.lower(), encode_call(function)[:4], True)
        )
    (file := cluster.directory / "contracts.toml").write_text(
        f'[contracts.real]\naddress = "{address}"\nabi = {json.dumps(str(abi_file))}\n'
        f"functions = {json.dumps([function.fn_name for function in functions])}\n"
        f"batched = {json.dumps(cluster.batched)}\n"
    )
    return await cluster.add_executor(CONTRACTS_FILE=file, MATCHING_ADDRESS=None, TRADE_MODULE_ADDRESS=None)


async def assert_runs_once(executor, function):
    """Return the names of the call's logs."""
    first, repeat = [await executor.execute(build_body(function, "once")) for _ in range(2)]
    assert (first["state"], repeat["tx_hash"]) == ("success", first["tx_hash"]), first
    assert len((await executor.get_settlement("once"))["attempts"]) == 1
    replay = await executor.execute(build_body(function, "replay"))
    assert (replay["state"], replay["tx_hash"]) == ("rejected", None)
    return [log["name"] for log in first["logs"]]


async def test_a_safe_transaction_with_safe_tx_gas_runs_once(cluster, net, safe_artifacts):
    safe = deploy_safe(net, safe_artifacts)
    token = deploy_token(net, safe.address, 50)
    function = sign_safe_transaction(safe, token.functions.transfer(PAYEE, 10), safe_tx_gas=900_000)
    executor = await start_executor(cluster, safe_artifacts / "Safe.sol/Safe.json", function)

    assert await assert_runs_once(executor, function) == ["Transfer", "ExecutionSuccess"]
    assert (token.functions.balanceOf(PAYEE).call(), safe.functions.nonce().call()) == (10, 1)


async def test_a_user_operation_runs_once(cluster, net, entry_point_artifacts):
    entry_point = deploy_contract(net, entry_point_artifacts / "EntryPoint.json")
    factory = deploy_contract(net, entry_point_artifacts / "SimpleAccountFactory.json", entry_point.address)
    send_transaction(net, factory.functions.createAccount(OWNER.address, 0))
    address = factory.functions.getAddress(OWNER.address, 0).call()
    account = load_contract(net, entry_point_artifacts / "SimpleAccount.json", address)
    send_transaction(net, entry_point.functions.depositTo(address), value=ONE)
    token = deploy_token(net, address, 50)
    payment = account.functions.execute(token.address, 0, encode_call(token.functions.transfer(PAYEE, 10)))
    call_gas, verification_gas, pre_verification_gas = 1_000_000, 300_000, 50_000
    fields = (address, 0, b"", encode_call(payment), call_gas, verification_gas, pre_verification_gas)
    fields += (10 * GWEI, GWEI, b"")
    digest = entry_point.functions.getUserOpHash((*fields, b"")).call()
    operation = (*fields, OWNER.sign_message(encode_defunct(digest)).signature)
    function = entry_point.functions.handleOps([operation], OWNER.address)
    executor = await start_executor(cluster, entry_point_artifacts / "EntryPoint.json", function)

    assert (await assert_runs_once(executor, function))[-2:] == ["Transfer", "UserOperationEvent"]
    assert token.functions.balanceOf(PAYEE).call() == 10
    assert entry_point.functions.getNonce(address, 0).call() == 1


async def test_ten_module_payouts_in_one_block_with_funds_for_five(cluster, net, safe_artifacts):
    safe, chain = deploy_safe(net, safe_artifacts), Chain(net)
    token = deploy_token(net, safe.address, 50)
    module = net.w3.to_checksum_address(
        net.batcher if cluster.batched else derive_address(net.executor_keys[0])
    )
    send_transaction(net, sign_safe_transaction(safe, safe.functions.enableModule(module)))

    def build_payout(payee, amount):
        transfer = encode_call(token.functions.transfer(payee, amount))
        return safe.functions.execTransactionFromModule(token.address, 0, transfer, 0)

    executor = await start_executor(cluster, safe_artifacts / "Safe.sol/Safe.json", build_payout(PAYEE, 0))
    assert (await executor.execute(build_body(build_payout(PAYEE, 0), "first")))["accepted"]
    payees = [f"0x{index:040}" for index in range(1000, 1010)]
    chain.pause_automine()
    for payee in payees:
        await executor.submit(build_body(build_payout(payee, 10), payee))
        await asyncio.sleep(0.05)  # So that the payouts are mostly simulated one by one.
    await executor.wait_for_state(payees[0], "pending")
    async with chain.mine_in_background():
        records = [
            await executor.wait_for_state(id, "success", "rejected", "reverted", "dropped") for id in payees
        ]

    outcomes = [(item["state"], token.functions.balanceOf(item["id"]).call()) for item in records]
    assert sorted(outcomes) == [("rejected", 0)] * 5 + [("success", 10)] * 5
    assert not [item for item in records if item["state"] == "rejected" and item["attempts"]]
    assert not safe.events.ExecutionFromModuleFailure().get_logs(from_block=0)

    settings = executor.settings | {"EXECUTOR_URL": executor.url, "MATCHER_URL": "none"}
    audit = await asyncio.to_thread(run_surefill, "audit", "--json", cwd=executor.directory, **settings)
    assert audit.code == 0, audit
