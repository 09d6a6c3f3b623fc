"""Our encodings and reference venue, compared with data recorded from a deployed venue."""

import pytest
from eth_utils.abi import abi_to_signature

from surefill_contracts.compiled import load_artifact
from surefill_contracts.decoder import Decoder
from surefill_contracts.derive import eip712, interface
from surefill_contracts.derive.decoding import OrderMatched, decode_match, decode_order_matches
from surefill_contracts.derive.match import Match
from surefill_infra.evm.signing import recover_signer
from surefill_infra.evm.values import ONE, from_hex, keccak, to_hex


@pytest.fixture(params=range(8))
def vector(recorded, request):
    return recorded("vectors.json")[request.param]


def test_calldata_round_trips_with_the_recorded_call(vector):
    match = Match.model_validate(vector["request"])
    assert to_hex(match.calldata()) == vector["calldata"]
    assert decode_match(from_hex(vector["calldata"])) == match


def test_digests_equal_the_recorded_ones_and_recover_their_signers(vector):
    match, domain = Match.model_validate(vector["request"]), vector["domain"]
    separator = eip712.domain_separator(domain["chainId"], domain["verifyingContract"].lower())
    digests = [eip712.action_digest(separator, action) for action in match.actions]
    assert to_hex(separator) == vector["domain_separator"]
    assert list(map(to_hex, digests)) == vector["digests"]
    assert list(map(recover_signer, digests, match.signatures)) == [action.signer for action in match.actions]


def test_the_reference_venue_has_every_function_and_event(recorded):
    def collect_signatures(abi):
        return {abi_to_signature(entry) for entry in abi if entry["type"] in ("function", "event")}

    assert collect_signatures(recorded("abi.json")) <= collect_signatures(
        load_artifact("Matching").abi + load_artifact("TradeModule").abi
    )


def test_every_error_of_a_deployed_venue_is_known(recorded):
    abis = [
        recorded("abi.json"),
        recorded("risk-errors-abi.json"),
        *recorded("modules-abi.json")["abi"].values(),
    ]
    errors = [entry for abi in abis for entry in abi if entry["type"] == "error"]
    assert len(errors) > 150
    for error in errors:
        revert = Decoder([interface.ABI]).decode_revert(
            keccak(abi_to_signature(error).encode())[:4] + (32).to_bytes(32) + bytes(256)
        )
        assert (revert.name, len(revert.args)) == (error["name"], len(error["inputs"]))


def test_the_logs_of_a_deployed_venues_modules_are_decoded(recorded):
    logs = [log for vector in recorded("module-vectors.json")["vectors"] for log in vector["logs"]]
    logs = [log for log in logs if "module" in log["emitter"].lower()]
    decoded = list(map(Decoder([interface.ABI]).decode_log, logs))
    assert {"NonceUsed", "RFQTradeCompleted"} <= {log["name"] for log in decoded}
    assert [(log["name"], set(log["args"])) for log in decoded] == [
        (log["event"].partition("(")[0], set(log["args"])) for log in logs
    ]


def test_a_recorded_receipt_decodes_to_one_fill(recorded):
    receipt, request = recorded("receipt.json"), recorded("vectors.json")[0]["request"]
    assert decode_order_matches(receipt["logs"], request["module_address"]) == [
        OrderMatched(request["asset_address"], 2, 3, True, 100 * ONE, ONE)
    ]
    assert decode_order_matches(receipt["logs"], request["asset_address"]) == []
