"""Runs the README's contract call example verbatim."""

import asyncio
import json
import re
import sys

import pytest

from surefill_contracts.compiled import load_artifact
from tests.clients.programs import ROOT, require_tool, run_tool
from tests.support.executor import Executor


@pytest.mark.devnet(extras=True)
async def test_the_readme_example_settles_a_token_transfer_once(net, tmp_path, monkeypatch):
    require_tool("curl")
    section = (
        (ROOT / "README.md").read_text().partition("## Settle your own contract")[2].partition("\n## ")[0]
    )
    toml, commands = (re.search(f"```{kind}\n(.*?)```", section, re.DOTALL)[1] for kind in ("toml", "sh"))
    (tmp_path / "contracts.toml").write_text(toml)
    async with Executor.create_in(tmp_path, {}) as executor:  # It reads the devnet's `.env`.
        await executor.start()
        commands = commands.replace("http://127.0.0.1:8081", executor.url)
        first, repeat = [
            json.loads(await asyncio.to_thread(run_tool, "sh", "-c", commands, cwd=tmp_path)) for _ in "12"
        ]
        monkeypatch.setenv("EXECUTOR_URL", executor.url)
        stdout = await asyncio.to_thread(
            run_tool, sys.executable, ROOT / "examples/own_contract.py", cwd=tmp_path
        )
    assert (first["state"], repeat["tx_hash"]) == ("success", first["tx_hash"])
    assert stdout == f"Paid in {first['tx_hash']}\n"
    transfer_args = first["logs"][0]["args"]
    assert net.call_uint(
        net.token, load_artifact("Token").encode_call("balanceOf", transfer_args["to"])
    ) == int(transfer_args["value"])
