import asyncio
import socket
import subprocess
import sys
import tempfile
import time
import tomllib
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from dotenv import dotenv_values

from surefill.devnet import Devnet, DevnetError, devnet
from surefill.devnet.anvil import find_anvil
from surefill.devnet.child import run_child
from surefill.devnet.geth import find_geth
from surefill_infra.evm.values import ONE, to_hex
from tests.contracts.chain import build_partial_match, fetch_filled, get_sender, send_transaction
from tests.support.node_faults import return_error


def is_listening(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", urlsplit(url).port)) == 0


def test_generated_files_describe_the_devnet(tmp_path):
    directory = tmp_path / "Zoë's #1 devnet"
    with devnet(directory, traders=201) as net:
        assert Devnet.load(directory / "devnet.json") == net
        settings = dotenv_values(directory / ".env")
        with open(settings["MARKETS_FILE"], "rb") as file:
            (market,) = tomllib.load(file)["markets"]
        assert (settings["RPC_URL"], settings["PRIVATE_KEY"]) == (net.rpc_url, net.executor_keys[0])
        assert (market["symbol"], market["asset"]) == ("BASE-QUOTE", net.asset)
        assert min(net.balance(net.traders[-1].subaccount_id, asset) for asset in ("base", "quote")) > ONE
    assert not is_listening(net.rpc_url)


@pytest.mark.parametrize(
    "mining", [{"block_time": 3600}, {"anvil_args": ["--no-mining", "--gas-limit", "30000000"]}]
)
def test_the_devnet_starts_without_waiting_for_a_block(tmp_path, mining):
    with devnet(tmp_path, **mining) as net:
        send_transaction(net, net.matching, build_partial_match(net).calldata())
        assert fetch_filled(net) == ONE


def test_a_state_change_while_mining_is_paused_reverts_a_pooled_transaction(net):
    net.rpc("evm_setAutomine", False)
    transaction = {
        "from": get_sender(net),
        "to": net.matching,
        "data": to_hex(build_partial_match(net).calldata()),
    }
    tx_hash = net.rpc("eth_sendTransaction", transaction)
    net.set_balance(3, "base", 0)
    net.rpc("evm_mine")
    assert net.rpc("eth_getTransactionReceipt", tx_hash)["status"] == "0x0"


def test_a_port_conflict_raises_and_keeps_the_running_devnets_files(tmp_path):
    with devnet(tmp_path) as net:
        with pytest.raises(DevnetError, match="in use"), devnet(tmp_path, port=urlsplit(net.rpc_url).port):
            pass
        assert Devnet.load(tmp_path / "devnet.json") == net


def test_anvil_exits_when_its_parent_is_killed():
    script = "from surefill.devnet.anvil import run_anvil\n"
    script += "with run_anvil() as chain: print(chain.rpc_url, flush=True); input()"
    with run_child(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as parent:
        url = parent.stdout.readline().strip()
        assert is_listening(url)
        parent.kill()
        deadline = time.monotonic() + 30
        while is_listening(url):
            assert time.monotonic() < deadline
            time.sleep(0.02)


def test_a_child_that_ignores_sigterm_is_killed():
    with run_child(
        ["sh", "-c", "trap '' TERM; echo; sleep 60"], grace_s=0.05, stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
    assert process.returncode == -9


def test_a_missing_installer_raises_an_error_that_names_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(DevnetError, match=r"install Foundry .* or Node\.js"):
        find_anvil()
    with pytest.raises(DevnetError, match="install Go"):
        find_geth()


def test_the_documented_example_fills_an_order(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    docs = (Path(__file__).parents[2] / "docs" / "contracts.md").read_text()
    exec(docs.partition("```python")[2].partition("```")[0], names := {})
    assert names["body"]["market"] == "BASE-QUOTE"


def test_a_new_devnet_keeps_user_entries_in_the_contracts_file(tmp_path):
    file = tmp_path / "contracts.toml"
    with devnet(tmp_path, extras=True) as first:
        file.write_text(file.read_text() + f'[contracts.mine]\naddress = "{first.token}"\n')
    with devnet(tmp_path, extras=True, traders=0) as second:
        addresses = {
            name: item["address"] for name, item in tomllib.loads(file.read_text())["contracts"].items()
        }
    assert addresses == {"token": second.token, "mine": first.token} and second.token != first.token


async def test_a_transaction_is_awaited_while_a_new_geth_is_still_indexing(net, node):
    node.on("eth_getTransactionReceipt", return_error("transaction indexing is in progress"), times=2)
    receipt = await asyncio.to_thread(replace(net, rpc_url=node.url).transact, net.traders[0].address, b"")
    assert receipt["status"] == "0x1"
