"""The requests for a call, for signed actions, and for a list of any kinds. Unknown fields are rejected."""

from typing import TYPE_CHECKING, Annotated, Any, Self, TypeAlias

from pydantic import BaseModel, Field, PlainSerializer, PlainValidator, WithJsonSchema

from surefill_contracts.derive.match import MAX_MAKERS, Action
from surefill_executor.interface.wire import MAX_ITEMS, MAX_PARENTS, Id, SettlementRequest
from surefill_infra.evm.values import HexData, Uint256, keccak, parse_address, to_hex

if TYPE_CHECKING:
    from web3.contract.base_contract import BaseContractFunction


def parse_checked_address(value: object) -> str:
    """Like `parse_address`, but an address in mixed case must have the right EIP-55 checksum."""
    address, digits = parse_address(value), str(value).strip()[2:]
    if digits not in (digits.lower(), digits.upper()):
        nibbles = keccak(address[2:].encode()).hex()
        for digit, nibble in zip(digits, nibbles, strict=False):
            if digit.isalpha() and digit.isupper() != (nibble >= "8"):
                raise ValueError("has a wrong checksum, so it may be mistyped")
    return address


def _parse_arguments(value: object) -> list[Any] | dict[str, Any]:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, dict):
        return value
    raise ValueError("must be a list, or an object by name")


def to_json_value(value: object) -> Any:
    """Encode bytes as hex, and integers as decimal strings, which no gateway rounds."""
    match value:
        case bool():
            return value
        case int():
            return str(int(value))
        case bytes():
            return to_hex(bytes(value))
        case list() | tuple():
            return [to_json_value(member) for member in value]
        case dict():
            return {name: to_json_value(member) for name, member in value.items()}
    return value


CheckedAddress = Annotated[
    str,
    PlainValidator(parse_checked_address),
    WithJsonSchema({"type": "string", "pattern": "^0x[0-9a-fA-F]{40}$"}),
]
Arguments: TypeAlias = Annotated[
    list[Any] | dict[str, Any],
    PlainValidator(_parse_arguments, json_schema_input_type=list[Any] | dict[str, Any]),
    PlainSerializer(to_json_value, when_used="json"),
]
ParentIds = Annotated[tuple[Id, ...], Field(max_length=MAX_PARENTS)]


class CallRequest(BaseModel, frozen=True, extra="forbid"):
    """A call of an allow-listed function: `contract`, `function` and `args`, or else `to` and `data`."""

    id: Id
    """Required, since two equal payouts may both be intended."""
    contract: str | None = None
    """Its name in the contracts file."""
    function: str | None = None
    """Its name, or its signature if the name is overloaded."""
    args: Arguments | None = None
    to: CheckedAddress | None = None
    data: HexData | None = None
    value: Uint256 = Field(default=0, json_schema_extra={"default": "0"})
    """In wei."""
    expiry: Uint256 | None = None
    """In Unix seconds of chain time. After it, the call is rejected if unsigned and cancelled if signed."""
    depends_on: ParentIds = ()
    gas: Uint256 | None = None
    """A floor for the gas limit, for a contract that needs more than simulation shows."""
    max_gas: Uint256 | None = None
    """The most gas that the call may use. It cannot raise the `max_gas` of the contracts file."""

    @classmethod
    def of(cls, function: "BaseContractFunction", *, id: str, **fields: Any) -> Self:
        """Build it from a bound web3.py function, such as `token.functions.transfer(alice, 5)`."""
        # web3.py's only public way to this, `build_transaction`, queries a node for gas and prices.
        data = function._encode_transaction_data()
        return cls.model_validate({"id": id, "to": function.address, "data": data, **fields})


class ActionRequest(BaseModel, frozen=True, extra="forbid"):
    """The arguments of one `verifyAndMatch`, for a module in `ACTION_MODULES`."""

    actions: Annotated[tuple[Action, ...], Field(min_length=1, max_length=MAX_MAKERS + 1)]
    signatures: Annotated[tuple[HexData, ...], Field(max_length=MAX_MAKERS + 1)]
    action_data: HexData = b""
    id: Id | None = None
    depends_on: ParentIds = ()
    max_gas: Uint256 | None = None
    """The most gas that the actions may use. The default is 1,500,000, plus 1,500,000 for each action."""


class TradeRequest(SettlementRequest, frozen=True, extra="forbid"):
    """Unknown fields are rejected, since a misspelt `id` or `depends_on` would lose its protection."""


Request: TypeAlias = SettlementRequest | CallRequest | ActionRequest

_TRADE_FIELDS = frozenset(TradeRequest.model_fields) - frozenset(ActionRequest.model_fields)


def _parse_item(value: object) -> Request:
    """Select the request type by its fields, so that an error names a field of that type only."""
    if not isinstance(value, dict):
        if isinstance(value, Request):
            return value
        raise ValueError("must be an object")
    if not _TRADE_FIELDS.isdisjoint(value):
        return TradeRequest.model_validate(value)
    return (ActionRequest if "actions" in value or "signatures" in value else CallRequest).model_validate(
        value
    )


_Item: TypeAlias = Annotated[
    Request, PlainValidator(_parse_item, json_schema_input_type=TradeRequest | CallRequest | ActionRequest)
]


class Submission(BaseModel, frozen=True):
    settlements: Annotated[list[_Item], Field(min_length=1, max_length=MAX_ITEMS, fail_fast=True)]
