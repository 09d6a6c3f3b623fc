"""`surefill deploy-batcher`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field, SecretStr

from surefill import terminal
from surefill.deploy import Function, deploy_batcher
from surefill.node import Node, NodeError
from surefill.operations.report import CommandError, Report
from surefill_contracts.derive import calldata
from surefill_contracts.derive.match import VERIFY_AND_MATCH
from surefill_executor.adapters.abi import contracts_file
from surefill_executor.settings import find_default_contracts_file, parse_private_key
from surefill_infra.errors import SetupError
from surefill_infra.evm.values import Address, HexData, parse_address, to_hex
from surefill_infra.logs import extract_url_secrets, redact_secrets
from surefill_infra.settings import CommaSeparated, NodeUrl, Settings


class _Settings(Settings):
    rpc_url: Annotated[CommaSeparated[NodeUrl], Field(min_length=1)]
    chain_id: int
    matching_address: Address | None = None
    contracts_file: Path | None = Field(default_factory=find_default_contracts_file)
    private_key: Annotated[CommaSeparated[SecretStr], Field(min_length=1)]


class Deployed(Report):
    batcher_address: str
    tx_hash: str
    owner: str
    senders: list[str]
    functions: list[str]
    venue: str | None
    owner_call: HexData | None
    """What the venue's owner must send to `venue`."""

    def print_text(self) -> None:
        terminal.print_line(("Deployed the Batcher", "bold green"), f" in {self.tx_hash}")
        terminal.print_line()
        if self.venue and self.owner_call:
            terminal.print_line(
                f"The venue's owner must call setTradeExecutor({self.batcher_address}, true):"
            )
            terminal.print_field("To", self.venue)
            terminal.print_field("Data", to_hex(self.owner_call))
        if len(self.functions) > bool(self.venue):
            terminal.print_line(f"Each batched contract must accept {self.batcher_address} as its caller.")
        terminal.print_line(f"Then restart the executor with BATCHER_ADDRESS={self.batcher_address}")


def deploy(senders: Sequence[str], owner: str | None, *, yes: bool) -> Deployed:
    settings = _Settings.load()
    try:
        keys = list(map(parse_private_key, settings.private_key))
    except ValueError as error:
        raise SetupError(f"PRIVATE_KEY: {error}") from None
    try:
        senders = list(map(parse_address, senders)) or [key.address for key in keys]
        owner = parse_address(owner or keys[0].address)
    except ValueError as error:
        raise SetupError(f"each --sender and --owner {error}") from None
    urls = (secret.get_secret_value() for secret in settings.rpc_url)
    if (url := next((url for url in urls if url.lower().startswith("http")), None)) is None:
        raise SetupError("RPC_URL: deploying needs an http:// or https:// node")
    venue, functions = settings.matching_address, _list_batched_functions(settings)
    try:
        if (chain_id := int(Node(url).rpc_call("eth_chainId"), 16)) != settings.chain_id:
            raise SetupError(f"CHAIN_ID: is {settings.chain_id}, but the node is on chain {chain_id}")
        terminal.print_note(f"A Batcher on chain {chain_id}, owned by {owner}, that can call:")
        for name in functions:
            terminal.print_note(f"  {name}")
        terminal.print_note(f"{', '.join(senders)} may call it. {keys[0].address} pays.")
        if not (yes or terminal.prompt_confirmation("Deploy it?")):
            raise CommandError("nothing was done; a script confirms with --yes")
        with terminal.show_progress("Waiting for the receipt"):
            payer = settings.private_key[0].get_secret_value()
            done = deploy_batcher(url, payer, list(functions.values()), senders, owner=owner)
    except NodeError as error:
        raise CommandError(redact_secrets(str(error), extract_url_secrets(url))) from None
    return Deployed(
        batcher_address=done.address,
        tx_hash=done.tx_hash,
        owner=owner,
        senders=senders,
        functions=list(functions),
        venue=venue,
        owner_call=calldata.encode_set_trade_executor(done.address, True) if venue else None,
    )


def _list_batched_functions(settings: _Settings) -> dict[str, Function]:
    """What the executor would send through the Batcher, by a name for people."""
    functions: dict[str, Function] = {}
    if venue := settings.matching_address:
        functions[f"verifyAndMatch on {venue}"] = (venue, VERIFY_AND_MATCH)
    if settings.contracts_file:
        for contract in contracts_file.load_allow_list(settings.contracts_file).by_name.values():
            for function in contract.functions if contract.batched else ():
                functions[f"{function.signature} on {contract.address}"] = (
                    contract.address,
                    function.selector,
                )
    if not functions:
        raise SetupError("nothing to batch: set MATCHING_ADDRESS, or `batched = true` in contracts.toml")
    return functions
