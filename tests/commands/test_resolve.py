import pytest

from surefill_contracts import batcher
from surefill_contracts.derive.match import VERIFY_AND_MATCH, Match
from surefill_infra.evm.values import ONE, from_hex
from tests.commands.deployment import poll_until, run_surefill
from tests.support.chain import Chain, derive_address
from tests.support.trades import Trade

UNKNOWN = "0x" + "ab" * 32


def encode_calldata(trade):
    return Match.model_validate(trade.body).calldata()


def send_externally(net, data, to=None):
    """Send `data` without simulation from a key that the executor does not use, and return the hash."""
    chain, key = Chain(net), net.executor_keys[3]
    nonce = int(net.rpc("eth_getTransactionCount", derive_address(key), "pending"), 16)
    return chain.send(chain.sign(key, nonce, to=to or net.matching, data=data, gas=3_000_000)).hash


def mine_externally(net, data, to=None):
    tx_hash = send_externally(net, data, to)
    poll_until(lambda: net.rpc("eth_getTransactionReceipt", tx_hash))
    return tx_hash


@pytest.fixture
def resolve_from_chain(isolated_deployment, tmp_path_factory):
    """A function that runs `resolve` with only `RPC_URL`: no executor and no store."""
    isolated = tmp_path_factory.mktemp("elsewhere")
    settings = {
        "RPC_URL": isolated_deployment.net.rpc_url,
        "EXECUTOR_URL": isolated_deployment.unreachable_url,
    }
    return lambda *args, **overrides: run_surefill("resolve", *args, cwd=isolated, **settings | overrides)


def test_a_hash_a_link_an_id_and_an_order_id_find_the_same_settlement(deployment):
    _, record = deployment.settle_trade()
    tx_hash = record["tx_hash"]
    subjects = tx_hash[2:].upper(), f"https://explorer.example/tx/{tx_hash}#logs", record["id"]
    result = deployment.run("resolve", *subjects, record["maker_order_id"], "--json")
    assert result.code == 0
    for answer in result.json["answers"]:
        assert [settlement["id"] for settlement in answer["settlements"]] == [record["id"]]
        assert answer["evidence"]["receipts"][0]["tx_hash"] == tx_hash
    assert len(result.json["answers"]) == 4


def test_an_open_settlement_exits_with_4(deployment):
    with deployment.pause_mining():
        _, record = deployment.submit_trade()
        result = deployment.run("resolve", record["tx_hash"])
    assert result.code == 4
    assert "Keep the pair" in result.out and "is unused" in result.out
    deployment.wait_for_state(record["id"], "success")


def test_the_hash_that_took_our_nonce_resolves_to_the_dropped_settlement(deployment):
    chain = Chain(deployment.net)
    with deployment.pause_mining():
        _, record = deployment.submit_trade()
        competing_tx = chain.mine_only(
            chain.sign(deployment.net.executor_keys[0], record["attempts"][0]["nonce"])
        )
    deployment.wait_for_state(record["id"], "dropped")
    result = deployment.run("resolve", competing_tx.hash)
    assert result.code == 3
    assert "took the nonce" in result.out and record["id"] in result.out


def test_the_second_maker_of_a_match_in_flight_is_found_through_the_matcher(deployment):
    terms = {"nonce": 7, "price": 90 * ONE}
    _, second = (deployment.place_order(trader, is_bid=False, amount=ONE, **terms) for trader in (2, 3))
    with deployment.pause_mining():
        deployment.place_order(4, is_bid=True, amount=2 * ONE, **terms)
        poll_until(lambda: deployment.send_request("/v1/settlements?state=pending")["settlements"])
        result = deployment.run("resolve", second["order_id"], "--json")
    [answer] = result.json["answers"]
    assert (result.code, answer["order"]["reserved_amount"]) == (4, "1")
    deployment.wait_for_state(answer["settlements"][0]["id"], "success")


def test_markup_and_control_characters_in_an_id_are_escaped(deployment):
    id = "[bold]a[/]:smile:\u202e\x9b2J"
    deployment.settle_trade(id=id)
    result = deployment.run("resolve", id, FORCE_COLOR=1)
    assert result.code == 0
    assert "[bold]a[/]:smile:\\u202e\\x9b2J" in result.out and "\x9b" not in result.out


def test_an_unknown_subject_is_not_reported_as_failed(deployment):
    result = deployment.run("resolve", "no-such-id", UNKNOWN, "--json")
    assert result.code == 5
    assert [answer["outcome"] for answer in result.json["answers"]] == ["unknown", "unknown"]


def test_a_file_of_hashes_is_resolved_from_the_chain_alone(isolated_deployment, resolve_from_chain, tmp_path):
    net = isolated_deployment.net
    valid, expired = Trade.create_signed(net), Trade.create_signed(net, expiry=1)
    items = [
        batcher.Item(bytes([n]) * 32, 900_000, encode_calldata(trade), net.matching)
        for n, trade in enumerate((valid, expired))
    ]
    expected = {
        mine_externally(net, encode_calldata(valid)): "settled",
        mine_externally(net, encode_calldata(expired)): "not_settled",
        mine_externally(net, batcher.encode_settle(items, batcher.Version.SECOND), net.batcher): "mixed",
        mine_externally(net, encode_calldata(valid), to="0x" + "11" * 20): "no_match",
        mine_externally(net, b"", to="0x" + "11" * 20): "no_match",
        mine_externally(net, from_hex("0x1234"), to="0x" + "11" * 20): "unknown",
        UNKNOWN: "unknown",
    }
    with isolated_deployment.pause_mining():
        expected[send_externally(net, encode_calldata(valid))] = "open"
        (file := tmp_path / "stranded.txt").write_text("\n".join(expected))
        result = resolve_from_chain("--file", file, "--json")
    replies = result.json["answers"]
    assert {answer["subject"]: answer["outcome"] for answer in replies} == expected
    [direct], [reverted], batch = (answer["transaction"]["matches"] for answer in replies[:3])
    assert [(order["amount"], order["filled"]) for order in direct["orders"]] == [
        (str(ONE), str(2 * ONE))
    ] * 2
    assert "Expired" in reverted["revert"]["name"]
    assert [match["result"] for match in batch] == ["settled", "reverted"]
    assert batch[1]["revert"] == reverted["revert"]


def deploy_forwarder(net):
    """Deploy a contract that, like a Safe, calls the venue and succeeds regardless of the result.

    It sends the selector of `verifyAndMatch` followed by `input[36:]`.
    """
    address = "0x" + "5a" * 20
    store_selector, copy_arguments = f"63{VERIFY_AND_MATCH.hex()}60e01b600052", "602436036024600437"
    call = f"600060006020360360006000{'73' + net.matching[2:]}5af100"
    net.rpc("anvil_setCode", address, f"0x{store_selector}{copy_arguments}{call}")
    net.set_trade_executor(address, True)
    return address


def test_a_fill_through_another_contract_is_resolved_from_module_logs(
    isolated_deployment, resolve_from_chain
):
    net = isolated_deployment.net
    safe, trades = (
        deploy_forwarder(net),
        [Trade.create_signed(net), Trade.create_signed(net), Trade.create_signed(net, expiry=1)],
    )
    readable = mine_externally(net, bytes(32) + encode_calldata(trades[0]), safe)
    opaque = mine_externally(net, bytes(36) + encode_calldata(trades[1])[4:], safe)
    failed_inside = mine_externally(net, bytes(32) + encode_calldata(trades[2]), safe)
    assert [trade.count_fills() for trade in trades] == [1, 1, 0]

    result = resolve_from_chain(readable, opaque, failed_inside, "--json")
    assert [answer["outcome"] for answer in result.json["answers"]] == ["settled", "unknown", "unknown"]
    assert result.code == 5 and "Book nothing" not in result.out and "Release" not in result.out
    result = resolve_from_chain(opaque, TRADE_MODULE_ADDRESS=f"{net.trade_module},{net.matching}")
    assert result.code == 0 and f"1 between taker {net.traders[0].subaccount_id} and maker" in result.out


def test_an_unconfirmed_receipt_is_open(isolated_deployment, resolve_from_chain):
    tx_hash = mine_externally(
        isolated_deployment.net, encode_calldata(Trade.create_signed(isolated_deployment.net))
    )
    unconfirmed = resolve_from_chain(tx_hash, CONFIRMATIONS=3)
    assert unconfirmed.code == 4 and "1 confirmation (3 required)" in unconfirmed.out
    isolated_deployment.net.rpc("anvil_mine", 2)
    confirmed = resolve_from_chain(tx_hash, CONFIRMATIONS=3)
    assert confirmed.code == 0 and "not finalized" in confirmed.out


def test_an_unreachable_node_exits_with_5_without_revealing_its_url(isolated_deployment, resolve_from_chain):
    result = resolve_from_chain(
        UNKNOWN, "--json", RPC_URL=f"{isolated_deployment.unreachable_url}/v2/my-secret-key"
    )
    assert result.code == 5 and "RPC_URL[0]" in result.json["error"]
    assert (
        "my-secret-key" not in result.out + result.err
        and isolated_deployment.unreachable_url not in result.out + result.err
    )


def test_an_invalid_setting_prints_a_one_line_error(resolve_from_chain):
    result = resolve_from_chain(UNKNOWN, RPC_URL="localhost")
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
    assert result.err.startswith("surefill: RPC_URL: must be a URL")


def test_a_file_with_invalid_rows_resolves_the_rest_and_exits_with_2(deployment):
    _, record = deployment.settle_trade()
    table = f"id,tx_hash\na,7.04E+76\nb,{record['tx_hash']}\nc,#N/A\nd,\n"
    result = deployment.run("resolve", "--file", "-", "--json", typed=table)
    outcomes = {answer["subject"]: answer["outcome"] for answer in result.json["answers"]}
    assert result.code == 2
    assert outcomes == {record["tx_hash"]: "settled"} | {f"line {n}": "unreadable" for n in (2, 4, 5)}


def test_database_url_takes_precedence_over_a_local_store(deployment, tmp_path):
    _, record = deployment.settle_trade()
    (empty := tmp_path / "empty.db").touch()
    isolated = {"DATABASE_URL": f"sqlite:///{empty}", "EXECUTOR_URL": deployment.unreachable_url}
    result = deployment.run("resolve", record["id"], **isolated)
    assert result.code == 5 and "DATABASE_URL names no journal" in result.err
    checks = deployment.run("doctor", "--json", **isolated).json["checks"]
    assert "no journal" in next(check["detail"] for check in checks if check["name"] == "store")


def test_a_secret_given_as_an_argument_is_not_echoed(deployment):
    key, url = deployment.net.executor_keys[0], "postgresql://user:a-long-password@db.example/db"
    for args in (
        ("resolve", key[2:].upper()),
        ("resolve", "--file", ".env"),
        ("resolve", url),
        ("audit", f"--from-block={url}"),
        ("doctor", url),
    ):
        result = deployment.run(*args)
        printed = "".join(filter(str.isalnum, result.out + result.err)).lower()
        assert result.code in (2, 5) and key[2:20] not in printed and "password" not in printed, args
