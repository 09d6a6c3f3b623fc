import json

import pytest
from eth_account import Account

from surefill_executor.sending import signers
from surefill_executor.settings import ExecutorSettings
from surefill_infra.errors import SetupError
from tests.support.chain import derive_address
from tests.support.node_faults import return_result
from tests.support.service import EarlyExitError
from tests.support.trades import Trade

PASSWORD = "correct: horse, bättery"
KEY = "0x" + "42" * 32


def write_keystore(file, key, kdf="scrypt"):
    file.write_text(json.dumps(Account.encrypt(key, PASSWORD, kdf=kdf, iterations=1024)))
    return file


def build_settings(**values):
    venue = {"matching_address": "0x" + "11" * 20, "trade_module_address": "0x" + "22" * 20}
    return ExecutorSettings(_env_file=None, rpc_url="http://127.0.0.1:1", chain_id=1, **venue, **values)


async def test_keystores_unlock_with_a_password_file_that_has_a_bom_and_crlf(cluster, net, tmp_path):
    first, second = net.executor_keys[:2]
    files = write_keystore(tmp_path / "a", first), write_keystore(tmp_path / "b", second, "pbkdf2")
    (tmp_path / "password").write_text(f"{PASSWORD}\r\n", encoding="utf-8-sig")
    executor = await cluster.add_executor(
        PRIVATE_KEY=None,
        KEYSTORE_FILE=f"{files[0]}, {files[1]}",
        KEYSTORE_PASSWORD_FILE=tmp_path / "password",
    )
    trade = Trade.create_signed(net)
    assert (await executor.execute(trade.body))["accepted"] and trade.count_fills() == 1
    assert [key["address"] for key in (await executor.get_status())["keys"]] == [
        derive_address(first),
        derive_address(second),
    ]


@pytest.mark.parametrize(
    ("content", "password", "problem"),
    [
        (..., "another password", "does not open with this password"),
        (b"{}", PASSWORD, "is not a JSON keystore"),
        (KEY.encode(), PASSWORD, "is not a JSON keystore"),
        (b"\xff\xfe", PASSWORD, "is not UTF-8 text"),
        (None, PASSWORD, "cannot be read: No such file"),
    ],
)
async def test_an_unusable_keystore_raises_an_error_with_the_cause(tmp_path, content, password, problem):
    file = tmp_path / "keystore.json"
    if content:
        write_keystore(file, KEY) if content is ... else file.write_bytes(content)
    with pytest.raises(SetupError, match=f"^KEYSTORE_FILE: .*{problem}") as error:
        await signers.load_signers(
            build_settings(keystore_file=[file], keystore_password=password), local=False
        )
    assert password not in str(error.value) and KEY[2:] not in str(error.value)


async def test_anvils_ten_keys_are_rejected_on_a_public_chain_from_any_source(tmp_path):
    Account.enable_unaudited_hdwallet_features()
    for index in range(10):
        key = Account.from_mnemonic("test " * 11 + "junk", account_path=f"m/44'/60'/0'/0/{index}").key.hex()
        stored = {"keystore_file": [write_keystore(tmp_path / "key", key)], "keystore_password": PASSWORD}
        for key_settings in (build_settings(private_key=f"{KEY},{key}"), build_settings(**stored)):
            assert await signers.load_signers(key_settings, local=True)
            with pytest.raises(SetupError, match="one of Anvil's public keys"):
                await signers.load_signers(key_settings, local=False)


async def test_the_executor_does_not_start_with_a_public_key_on_another_node(cluster, node):
    node.on("web3_clientVersion", return_result("Geth/v1.16.0"))
    with pytest.raises(EarlyExitError, match=r"PRIVATE_KEY: 0x\w+ is one of Anvil's public keys"):
        await cluster.add_executor(RPC_URL=node.url)
    assert not node.sent
