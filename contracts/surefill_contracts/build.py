"""Compiles `src/` into the committed artifacts, with solc from npm."""

import argparse
import json
import subprocess
from pathlib import Path
from typing import Any

from surefill_contracts.compiled import ARTIFACT_DIRECTORY

CONTRACTS_DIRECTORY = Path(__file__).parents[1]

TEST_ARTIFACT_DIRECTORY = CONTRACTS_DIRECTORY.parent / "tests" / "support" / "artifacts"

# Contracts for users' chains target an EVM version that all of those chains support.
TARGETS = [
    ("*.sol", "paris", ARTIFACT_DIRECTORY),
    ("venue/*.sol", "cancun", ARTIFACT_DIRECTORY),
    ("testing/*.sol", "cancun", TEST_ARTIFACT_DIRECTORY),
]
OUTPUTS = ["abi", "evm.bytecode.object", "storageLayout"]

_SOLC = """
const fs = require("fs");
const root = (path) => (path[0] == "@" ? "node_modules/" : "src/");
const read = (path) => ({ contents: fs.readFileSync(root(path) + path, "utf8") });
process.stdout.write(require("solc").compile(fs.readFileSync(0, "utf8"), { import: read }));
"""


def compile_sources(sources: dict[str, str], evm_version: str) -> dict[str, dict[str, Any]]:
    """Compile `sources`, and return the artifact of the contract that each file is named after."""
    settings = {
        "evmVersion": evm_version,
        "viaIR": True,
        "optimizer": {"enabled": True, "runs": 10_000},
        "metadata": {"bytecodeHash": "none"},
        "outputSelection": {path: {Path(path).stem: OUTPUTS} for path in sources},
    }
    contents = {path: {"content": text} for path, text in sources.items()}
    request = json.dumps({"language": "Solidity", "sources": contents, "settings": settings})
    output = json.loads(
        subprocess.check_output(["node", "-e", _SOLC], input=request.encode(), cwd=CONTRACTS_DIRECTORY)
    )
    if errors := output.get("errors"):
        raise SystemExit("".join(error["formattedMessage"] for error in errors))
    return {
        name: {
            "abi": contract["abi"],
            "bytecode": "0x" + contract["evm"]["bytecode"]["object"],
            "slots": {entry["label"]: int(entry["slot"]) for entry in contract["storageLayout"]["storage"]},
        }
        for path in sources
        for name, contract in output["contracts"].get(path, {}).items()
        if contract["evm"]["bytecode"]["object"]
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m surefill_contracts.build", description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing; fail if an artifact differs")
    check = parser.parse_args().check
    install = ["npm", "install", "--ignore-scripts", "--no-package-lock", "--no-audit", "--loglevel=error"]
    subprocess.run(install, cwd=CONTRACTS_DIRECTORY, check=True, stdout=subprocess.DEVNULL)
    for pattern, evm_version, directory in TARGETS:
        paths = sorted((CONTRACTS_DIRECTORY / "src").glob(pattern))
        sources = {str(path.relative_to(CONTRACTS_DIRECTORY / "src")): path.read_text() for path in paths}
        for name, artifact in compile_sources(sources, evm_version).items():
            file, text = directory / f"{name}.json", json.dumps(artifact, indent=1) + "\n"
            if not check:
                file.write_text(text)
            elif not file.exists() or file.read_text() != text:
                raise SystemExit(f"{file} differs from its source: run `python -m surefill_contracts.build`")


if __name__ == "__main__":
    main()
