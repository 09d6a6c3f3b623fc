"""Turns a request for an allow-listed function into a call."""

import hashlib

import orjson

from surefill_executor.adapters.abi.allow_list import AllowList, Contract, Function
from surefill_executor.adapters.abi.token_limits import get_token_limits
from surefill_executor.domain import ids
from surefill_executor.domain.call import NO_EXPIRY, Call
from surefill_executor.domain.settlement import Settlement
from surefill_executor.interface.requests import CallRequest, to_json_value
from surefill_infra import compact_json
from surefill_infra.evm import words
from surefill_infra.evm.values import keccak, to_hex
from surefill_infra.http import HttpError

_MILLISECOND_TIMESTAMPS = range(1_500_000_000_000, 4_200_000_000_000)
"""The years 2017 to 2103, as JavaScript's `Date.now()` returns them."""


def build_contract_call(request: CallRequest, allow_list: AllowList, chain_id: int) -> Call:
    """Raises an `HttpError` that names the field. A call by name equals the same call as calldata."""
    as_calldata = request.to is not None or request.data is not None
    contract, function, data = (_resolve_by_calldata if as_calldata else _resolve_by_name)(
        request, allow_list
    )
    value = request.value
    if value and not function.payable:
        raise HttpError(400, f"must be 0, since {function.name} is not payable", field="value")
    if value > contract.max_value_wei:
        raise HttpError(
            400, f"is above the contract's max_value_wei, {contract.max_value_wei}", field="value"
        )
    if (expiry := _get_expiry(request)) in _MILLISECOND_TIMESTAMPS:
        raise HttpError(400, "must be in seconds, and this looks like milliseconds", field="expiry")
    max_gas = min(filter(None, (request.max_gas, contract.max_gas)), default=None)
    if request.gas and max_gas and request.gas > max_gas:
        raise HttpError(400, f"is above max_gas, {max_gas}", field="gas")
    summary = {
        "kind": "call",
        "to": contract.address,
        "contract": contract.name,
        "function": function.name,
        "value": str(value),
    }
    return Call(
        to=contract.address,
        data=data,
        value=value,
        expiry=expiry,
        digest=keccak(
            words.encode_uint(chain_id)
            + words.encode_address(contract.address)
            + words.encode_uint(value)
            + data
        ),
        terms=_build_terms(request, contract.address),
        summary=compact_json.encode_json(summary),
        limits=get_token_limits(contract.address, function, data),
        proof=function.proof,
        batched=contract.batched,
        returns_bool=function.returns_bool,
        keeps_logs=True,
        gas_budget_wei=contract.gas_budget_wei,
        max_gas=max_gas and min(max_gas, NO_EXPIRY),
        min_gas=min(request.gas or 0, NO_EXPIRY) or None,
    )


def hash_request(request: CallRequest) -> bytes:
    """Return a digest of a request by name that does not depend on the ABI. It is empty for calldata."""
    if request.contract is None:
        return b""
    fields = [
        request.contract.strip(),
        "".join((request.function or "").split()),
        to_json_value(request.args or []),
        str(request.value),
        _get_expiry(request),
        sorted(set(request.depends_on)),
    ]
    return hashlib.sha256(orjson.dumps(fields, option=orjson.OPT_SORT_KEYS)).digest()[:8]


def is_repeat(request: CallRequest, stored: Settlement) -> bool:
    """Whether `request`, which the current allow-list rejects, is the request that `stored` came from."""
    if stored.fingerprint is None:
        return False
    if request.to is not None and request.data is not None:
        fingerprint = ids.compute_fingerprint(
            request.data, _build_terms(request, request.to), request.depends_on
        )
        return ids.is_same_request(stored.fingerprint, fingerprint)
    if stored_digest := stored.fingerprint[ids.FINGERPRINT_BYTES :]:
        return stored_digest == hash_request(request)
    # It was posted as calldata, or to release 0.2.0. Without an ABI, `args` cannot be compared.
    summary, function = orjson.loads(stored.summary), "".join((request.function or "").split())
    return (
        summary.get("contract") == (request.contract or "").strip()
        and summary.get("function") in (function, function.partition("(")[0])
        and (summary.get("value"), stored.expiry) == (str(request.value), _get_expiry(request))
    )


def check_size(request: CallRequest, max_bytes: int) -> None:
    """Raise a 413 if the calldata must exceed `max_bytes`. It encodes nothing, and its work is bounded."""
    if len(request.data or b"") > max_bytes:
        raise HttpError(413, f"is larger than a transaction's {max_bytes} bytes", field="data")
    # Each scalar and each empty array takes at least one 32-byte word, and every other value contains one.
    level: list[object] = [request.args]
    leaf_count = 0
    while level:
        children: list[object] = []
        for value in level:
            if value and isinstance(value, list | tuple | dict):
                children += value.values() if isinstance(value, dict) else value
            else:
                leaf_count += 1
        if 32 * (leaf_count + len(children)) > max_bytes:
            raise HttpError(413, f"encodes to more than a transaction's {max_bytes} bytes", field="args")
        level = children


def _get_expiry(request: CallRequest) -> int:
    return NO_EXPIRY if request.expiry is None else min(request.expiry, NO_EXPIRY)


def _build_terms(request: CallRequest, to: str) -> tuple[str, ...]:
    return to, str(request.value), str(_get_expiry(request))


def _resolve_by_name(request: CallRequest, allow_list: AllowList) -> tuple[Contract, Function, bytes]:
    if request.contract is None:
        raise HttpError(400, "is required, with function and args; or send to and data", field="contract")
    if not (contract := allow_list.by_name.get(request.contract.strip())):
        raise HttpError(
            400,
            f"is not in the contracts file, which has {_format_contract_names(allow_list)}",
            field="contract",
        )
    if request.function is None:
        raise HttpError(400, "is required with contract", field="function")
    requested_name = "".join(request.function.split())
    for function in contract.functions:
        if requested_name in (function.name, function.signature):
            return (
                contract,
                function,
                function.selector + function.parameters.encode_arguments(request.args or []),
            )
    if overloads := [
        function.signature
        for function in contract.functions
        if function.name.startswith(f"{requested_name}(")
    ]:
        raise HttpError(400, f"is overloaded; write {' or '.join(overloads)}", field="function")
    raise HttpError(400, f"is not among {_format_allowed_functions(contract)}", field="function")


def _resolve_by_calldata(request: CallRequest, allow_list: AllowList) -> tuple[Contract, Function, bytes]:
    for field in ("contract", "function", "args"):
        if getattr(request, field) is not None:
            raise HttpError(400, "cannot be sent together with to and data", field=field)
    if request.to is None:
        raise HttpError(400, "is required with data", field="to")
    if request.data is None:
        raise HttpError(400, "is required with to", field="data")
    if not (contract := allow_list.by_address.get(request.to)):
        raise HttpError(
            400, f"is not in the contracts file, which has {_format_contract_names(allow_list)}", field="to"
        )
    selector = request.data[:4]
    for function in contract.functions:
        if function.selector == selector:
            function.parameters.check_encoding(request.data[4:])
            return contract, function, request.data
    raise HttpError(
        400,
        f"calls {to_hex(selector)}, which is not among {_format_allowed_functions(contract)}",
        field="data",
    )


def _format_contract_names(allow_list: AllowList) -> str:
    return ", ".join(allow_list.by_name) or "no contracts"


def _format_allowed_functions(contract: Contract) -> str:
    names = ", ".join(function.name for function in contract.functions)
    return f"the allowed functions of {contract.name}: {names}"
