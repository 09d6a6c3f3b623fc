"""Installs the real nodes and contracts that tests use. Tests skip where the installer is missing."""

import os
import platform
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

from surefill.devnet.binaries import ensure_cached_binary, wait_for_url
from surefill.devnet.child import run_child
from tests.support.ports import reserve_port

HARDHAT = {2: "2.29.1", 3: "3.18.0"}
NODE_JS = "22.24.0"
"""Hardhat 3 needs Node.js 22, which is also published on npm."""


def require_program(program, purpose):
    if not shutil.which(program):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is absent; it {purpose}")


def _npm_install(project, package, path, *extra_options):
    options = ["--ignore-scripts", "--no-package-lock", "--no-audit", "--no-fund", "--loglevel=error"]
    command = [shutil.which("npm"), "install", "--prefix", project, *options, *extra_options, package]
    subprocess.run(command, env=os.environ | {"PATH": path}, check=True)


def install_contracts(name, version):
    """Return the directory of an npm package of compiled contracts, installed without its peers."""
    require_program("npm", f"installs {name}")

    def install_package(temp_directory):
        _npm_install(temp_directory, f"{name}@{version}", os.environ["PATH"], "--legacy-peer-deps")
        return temp_directory / "node_modules" / name

    return ensure_cached_binary(f"{name.lstrip('@').replace('/', '-')}-{version}", install_package)


def _install_node_js():
    machine = {"x86_64": "x64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
    system = f"{sys.platform}-{machine}"
    package = f"node-bin-{system}" if system == "darwin-arm64" else f"node-{system}"

    def install_package(temp_directory):
        _npm_install(temp_directory, f"{package}@{NODE_JS}", os.environ["PATH"])
        return temp_directory / "node_modules" / package / "bin"

    return ensure_cached_binary(f"node-{NODE_JS}", install_package) / "node"


def _install_hardhat_project(major, node):
    package, config = (
        ('{"type": "module"}', "export default {};") if major == 3 else ("{}", "module.exports = {};")
    )

    def install_package(temp_directory):
        (project := temp_directory / "project").mkdir()
        (project / "package.json").write_text(package)
        (project / "hardhat.config.js").write_text(config)
        # Under an older Node.js, npm silently omits Hardhat's native module.
        _npm_install(project, f"hardhat@{HARDHAT[major]}", f"{node.parent}{os.pathsep}{os.environ['PATH']}")
        return project

    return ensure_cached_binary(f"hardhat-{HARDHAT[major]}", install_package)


@contextmanager
def run_hardhat(major, directory):
    """Run Hardhat with its default settings and without telemetry, and yield its URL."""
    require_program("npm", "installs Hardhat")
    project = _install_hardhat_project(major, node := _install_node_js())
    environment = {"HOME": str(directory), "CI": "true", "HARDHAT_DISABLE_TELEMETRY": "true"}
    with reserve_port() as port, (log := directory / "hardhat.log").open("wb") as output:
        command = [node, "node_modules/.bin/hardhat", "node", "--hostname", "127.0.0.1", "--port", str(port)]
        with run_child(command, cwd=project, env=environment, stdout=output, stderr=output) as process:
            yield wait_for_url("Hardhat", process, log, r"server at http://(127\.0\.0\.1:\d+)")
