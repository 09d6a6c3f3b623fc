import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from importlib.metadata import version
from urllib.request import urlopen

import pytest

from surefill.devnet import Devnet
from surefill.devnet.child import run_child
from surefill.devnet.services import run_service
from tests.commands.deployment import poll_until, run_surefill
from tests.support.service import SUREFILL, build_environment


@contextmanager
def run_in_foreground(*args, cwd, **settings):
    with (log := cwd / "output").open("w") as out:
        options = {"cwd": cwd, "env": build_environment(settings), "stdout": out, "stderr": out}
        with run_child([SUREFILL, *args], **options) as process:
            yield process, log


def test_the_demo_ignores_user_settings_and_removes_its_files(tmp_path):
    (temp_directory := tmp_path / "scratch").mkdir()
    (tmp_path / ".env").write_text("CHAIN_ID=nonsense\nDRY_RUN=true\n")
    result = run_surefill(
        "demo", cwd=tmp_path, TMPDIR=temp_directory, PRIVATE_KEY="none", DATABASE_URL="sqlite:///mine.db"
    )
    assert result.code == 0, result
    assert re.search(
        r"success.*reverted.*TM_InsufficientBalance.*timeout.*success.*They agree", result.out, re.S
    )
    assert sorted(path.name for path in tmp_path.rglob("*")) == [".env", "scratch"]


@pytest.mark.slow
def test_demo_keep_trades_and_passes_the_audit_until_interrupted(tmp_path):
    with run_in_foreground("demo", "--keep", cwd=tmp_path) as (process, log):
        directory = poll_until(lambda: re.search(r"cd (\S+) &&", log.read_text()))[1]
        trades = re.search(r"http\S+/v1/trades", log.read_text())[0]
        poll_until(lambda: len(json.load(urlopen(trades))["trades"]) > 2)
        audited = run_surefill("audit", "--json", cwd=directory)
        assert (audited.code, audited.json["findings"]) == (0, [])
        process.send_signal(signal.SIGINT)
        assert process.wait() == 0
    assert "Traceback" not in log.read_text()
    assert not os.path.exists(directory)


@pytest.mark.slow
def test_services_start_on_a_devnet_restarted_in_the_same_directory(tmp_path):
    directory = tmp_path / "devnet"
    for _ in range(2):
        with run_in_foreground("devnet", "--port=0", "--traders=3", cwd=tmp_path) as (process, _):
            poll_until((directory / "devnet.json").exists)
            net = Devnet.load(directory / "devnet.json")
            assert len(net.traders) == 3
            net.rpc("anvil_mine", 70)  # Binds the store to a block that the next chain lacks.
            with run_service("executor", directory, {}) as executor:
                executor.wait_until_serving()
            with (directory / ".env").open("a") as env:
                env.write("LOG_LEVEL=error\n")
            second = run_surefill("devnet", "--port=0", cwd=tmp_path)
            assert second.code == 2 and "already running" in second.err
        assert process.returncode == 0
        assert not (directory / "devnet.json").exists()
    assert (directory / "earlier" / "executor.db").exists()
    settings = (directory / ".env").read_text()
    assert (settings.count("RPC_URL="), settings.count("LOG_LEVEL=error")) == (1, 2)


def test_a_devnet_does_not_overwrite_a_foreign_env_file(tmp_path):
    (tmp_path / ".env").write_text("PRIVATE_KEY=my only copy\n")
    result = run_surefill("devnet", "--port=0", "--dir=.", cwd=tmp_path)
    assert result.code == 2 and ".env is not a devnet's" in result.err
    assert (tmp_path / ".env").read_text() == "PRIVATE_KEY=my only copy\n"


def test_version_prints_the_distribution_version(tmp_path):
    assert run_surefill("--version", cwd=tmp_path).out == f"surefill {version('surefill')}\n"


def test_cli_and_pytest_plugin_import_no_heavy_dependency():
    code = "import sys, surefill.cli, surefill.pytest_plugin; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"aiohttp", "pydantic", "sqlalchemy"} & set(modules.split())
