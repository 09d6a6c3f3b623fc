"""An invalid setting or an incompatible store fails startup with a one-line error."""

import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.chain import derive_address
from tests.support.node_faults import return_result
from tests.support.service import EarlyExitError
from tests.support.waiting import wait_until

UNKNOWN_ADDRESS = "0x" + "11" * 20


async def get_startup_error(executor, **settings):
    before = dict(executor.settings)
    with pytest.raises(EarlyExitError) as exited:
        await executor.start(**settings)
    executor.settings = before
    [line] = str(exited.value).splitlines()
    return line


@pytest.mark.parametrize(
    ("settings", "expected_text"),
    [
        ({"CHAIN_ID": "1"}, "CHAIN_ID: is 1, but RPC_URL[0]: is on chain 31337"),
        ({"MATCHING_ADDRESS": UNKNOWN_ADDRESS}, "MATCHING_ADDRESS"),
        ({"TRADE_MODULE_ADDRESS": UNKNOWN_ADDRESS}, "TRADE_MODULE_ADDRESS"),
        ({"BATCHER_ADDRESS": UNKNOWN_ADDRESS}, "BATCHER_ADDRESS"),
        ({"PRIVATE_KEY": "ab" * 32}, "is not a trade executor"),
        ({"PRIVATE_KEY": "0xsecret", "RPC_URL": "secret", "CHAIN_ID": None}, "CHAIN_ID: not set"),
        ({"HOST": "0.0.0.0"}, "API_TOKEN"),
        ({"DATABASE_URL": "mysql://user:secret@127.0.0.1/db"}, "DATABASE_URL"),
        ({"ERROR_ABI_FILES": "absent.json"}, "absent.json"),
    ],
)
async def test_an_invalid_setting_is_named_in_one_line_without_its_value(cluster, settings, expected_text):
    line = await get_startup_error(await cluster.add_executor(start=False), **settings)
    assert expected_text in line and "secret" not in line


async def test_database_url_is_required_on_a_public_chain(net, cluster, node):
    key = "ab" * 32
    net.set_trade_executor(derive_address("0x" + key), True)
    node.on("web3_clientVersion", return_result("Geth/v1.16.0"))
    executor = await cluster.add_executor(start=False, RPC_URL=node.url, PRIVATE_KEY=key, DATABASE_URL=None)
    assert "DATABASE_URL: must be set" in await get_startup_error(executor)


async def test_a_second_process_on_one_sqlite_file_fails_to_start(cluster, executor, store_url):
    second = await cluster.add_executor(start=False, DATABASE_URL=store_url)
    assert "another process is already using" in await get_startup_error(second)


@pytest.mark.parametrize(
    ("change", "expected_text"),
    [
        ("UPDATE executor_version SET version_num = '9999'", "a newer release"),
        ("UPDATE journal SET chain_id = 8453", "belongs to chain 8453"),
    ],
)
async def test_an_incompatible_store_is_rejected_and_not_modified(executor, store_url, change, expected_text):
    await executor.terminate()
    path = Path(store_url.removeprefix("sqlite:///"))
    with closing(sqlite3.connect(path, isolation_level=None)) as store:
        store.execute(change)
    before = await asyncio.to_thread(path.read_bytes)
    assert expected_text in await get_startup_error(executor)
    assert await asyncio.to_thread(path.read_bytes) == before


async def test_a_dot_env_with_bom_and_crlf_is_read_and_the_environment_takes_precedence(net, cluster):
    executor = await cluster.add_executor(
        start=False, CHAIN_ID=None, PRIVATE_KEY=None, WAIT_FOR_RECEIPT="false"
    )
    lines = [
        f"CHAIN_ID = {net.chain_id} ",
        f'export PRIVATE_KEY="{net.executor_keys[0][2:]}, "',
        "PORT=1",
        "CONFIRMATION=5",
        "API_TOKEN=",
    ]
    (executor.directory / ".env").write_text("\r\n".join(lines), encoding="utf-8-sig")
    await executor.start()
    assert "always waits" in executor.log
    await wait_until(lambda: "CONFIRMATION is no setting; did you mean CONFIRMATIONS?" in executor.log)
