"""The files that let the services run in a devnet's directory with no other settings."""

import codecs
import json
import re
from pathlib import Path

from surefill.devnet.venue import ASSET, MARKET, Devnet
from surefill_contracts.compiled import load_artifact

_MARKETS_TOML = f"""\
[[markets]]
symbol = "{MARKET}"
asset = "{ASSET}"
sub_id = "0"
tick = "0.01"
lot = "0.001"
min_size = "0.001"
maker_fee_bps = "0"
taker_fee_bps = "0"
"""

_TOKEN_TOML = """\
[contracts.token]
address = "{address}"
abi = "Token.json"
functions = ["transfer"]
"""
_TOKEN_ADDRESS = re.compile(rb'(?<=\[contracts\.token\]\naddress = ")\w+')


def write_files(directory: Path, net: Devnet) -> None:
    """Write the settings files, and `devnet.json` last. Keep the user's additions to existing files."""
    markets = directory.resolve() / "markets.toml"
    if not markets.exists():
        markets.write_text(_MARKETS_TOML)
    if net.token:
        _write_token_files(directory, net.token)
    # Quoted, as a path may hold " #".
    markets_file = json.dumps(str(markets), ensure_ascii=False)
    _update_env(directory / ".env", net.settings() | {"MARKETS_FILE": markets_file})
    temp_file = directory / "devnet.json.tmp"
    net.save(temp_file)
    temp_file.replace(directory / "devnet.json")


def _write_token_files(directory: Path, address: str) -> None:
    (directory / "Token.json").write_text(json.dumps(load_artifact("Token").abi, indent=1) + "\n")
    file = directory / "contracts.toml"
    if file.exists():
        file.write_bytes(_TOKEN_ADDRESS.sub(address.encode(), file.read_bytes()))
    else:
        file.write_text(_TOKEN_TOML.format(address=address))


def _update_env(file: Path, settings: dict[str, object]) -> None:
    managed_line = re.compile(rf"\s*(export\s+)?({'|'.join(settings)})\s*=".encode(), re.IGNORECASE)
    existing_lines = file.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines() if file.exists() else []
    lines = [f"{name}={value}".encode() for name, value in settings.items()]
    file.write_bytes(
        b"\n".join([*lines, *(line for line in existing_lines if not managed_line.match(line)), b""])
    )
