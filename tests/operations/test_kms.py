import base64
import itertools
import logging

import boto3
import pytest
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, utils
from moto.kms.utils import ECDSAPrivateKey
from moto.server import ThreadedMotoServer

from surefill_executor.sending import kms as kms_module
from surefill_executor.sending.kms import KmsSigner, convert_der_signature
from surefill_infra.errors import SetupError, Unavailable
from surefill_infra.evm.signing import CURVE_ORDER, Key, recover_signer
from surefill_infra.evm.values import keccak
from tests.operations.test_keys import build_settings
from tests.support.http_proxy import HttpProxy
from tests.support.proxy import RequestGate, return_status
from tests.support.trades import Trade
from tests.support.waiting import wait_until

DUMMY = {"aws_access_key_id": "dummy-access-key", "aws_secret_access_key": "dummy-secret-key"}
REGION = "eu-west-1"


@pytest.fixture(scope="module")
def kms():
    """A KMS client for moto, patched not to hash a digest again, since KMS does not."""

    def sign_digest(key, digest, _algorithm):
        return key.private_key.sign(digest, ec.ECDSA(utils.Prehashed(hashes.SHA256())))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ECDSAPrivateKey, "sign", sign_digest)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        yield boto3.client("kms", region_name=REGION, endpoint_url=url, **DUMMY)
        server.stop()


def create_key(kms, spec="ECC_SECG_P256K1"):
    return kms.create_key(KeyUsage="SIGN_VERIFY", KeySpec=spec)["KeyMetadata"]["Arn"]


def connect_signer(key_id, url):
    return KmsSigner.connect(key_id, build_settings(aws_endpoint_url=url, aws_region=REGION, **DUMMY))


def fail_after(count):
    """Return a proxy rule that fails after `count` requests, so that a batch is only partly signed."""
    numbers = itertools.count()
    return lambda request, forward: (
        forward(request) if next(numbers) < count else return_status(500)(request, forward)
    )


def test_high_and_low_s_convert_to_the_local_keys_signature():
    key = Key(keccak(b"a key"))
    for digest in (keccak(bytes([n])) for n in range(20)):
        signature = key.sign(digest)
        r, s = int.from_bytes(signature[:32]), int.from_bytes(signature[32:64])
        for der in (utils.encode_dss_signature(r, s), utils.encode_dss_signature(r, CURVE_ORDER - s)):
            assert convert_der_signature(der, digest, key.address) == signature
            assert convert_der_signature(der, keccak(digest), key.address) is None
            assert convert_der_signature(der[:-1], digest, key.address) is None


async def test_an_unusable_key_is_rejected_at_startup(kms):
    url = kms.meta.endpoint_url
    with pytest.raises(SetupError, match="KMS_KEY_ID: must name a key whose spec is ECC_SECG_P256K1"):
        await connect_signer(create_key(kms, "ECC_NIST_P256"), url)
    with pytest.raises(SetupError, match="KMS_KEY_ID: KMS failed with NotFoundException"):
        await connect_signer("alias/absent", url)

    async def deny_signing(request, forward):
        denied = return_status(400, '{"__type": "AccessDeniedException"}')
        return await (denied(request, forward) if b"DIGEST" in request.body else forward(request))

    async with HttpProxy.run_for_upstream(url) as proxy:
        proxy.on("", deny_signing)
        with pytest.raises(SetupError, match="KMS_KEY_ID: KMS failed with AccessDeniedException"):
            await connect_signer(create_key(kms), proxy.url)


async def test_requests_are_bounded_in_concurrency_and_duration(kms, monkeypatch):
    digests = [keccak(bytes([n])) for n in range(40)]
    async with HttpProxy.run_for_upstream(kms.meta.endpoint_url) as proxy:
        signer = await connect_signer(create_key(kms), proxy.url)
        assert set(map(recover_signer, digests, await signer.sign_digests(digests))) == {signer.address}

        monkeypatch.setattr(kms_module, "REQUEST_TIMEOUT_S", 1)
        proxy.on("", gate := RequestGate())
        with pytest.raises(Unavailable, match="TimeoutError"):
            await signer.sign_digests(digests)
        assert 0 < len(gate.held) <= kms_module.CONCURRENCY
        gate.deliver()


async def test_a_quota_slows_signing_and_a_failure_keeps_what_was_signed(kms):
    digests, calls = [keccak(bytes([n])) for n in range(24)], itertools.count()

    async def throttle_requests(request, forward):
        throttled = return_status(400, '{"__type": "ThrottlingException"}')
        return await (throttled(request, forward) if next(calls) < 40 else forward(request))

    async def deny_last_digest(request, forward):
        denied = return_status(400, '{"__type": "AccessDeniedException"}')
        is_last = base64.b64encode(digests[-1]) in request.body
        return await (denied(request, forward) if is_last else forward(request))

    async with HttpProxy.run_for_upstream(kms.meta.endpoint_url) as proxy:
        signer = await connect_signer(create_key(kms), proxy.url)
        for rule, count in ((throttle_requests, 24), (deny_last_digest, 23)):
            with proxy.on("", rule):
                assert (
                    list(map(recover_signer, digests, await signer.sign_digests(digests)))
                    == [signer.address] * count
                )


async def test_an_outage_alerts_loses_nothing_and_leaves_no_gap(cluster, net, node, chain, kms):
    arn, proxy = create_key(kms), await cluster.start_http_proxy(kms.meta.endpoint_url)
    address = (await connect_signer(arn, proxy.url)).address
    net.set_trade_executor(address, True)
    net.rpc("anvil_setBalance", address, hex(10**20))
    credentials = {name.upper(): value for name, value in DUMMY.items()}
    executor = await cluster.add_executor(
        RPC_URL=node.url, PRIVATE_KEY=None, KMS_KEY_ID=arn, AWS_ENDPOINT_URL=proxy.url, **credentials
    )
    signed, *waiting = trades = [Trade.create_signed(net) for _ in range(7)]
    chain.pause_automine()
    await executor.submit(signed.body)
    await wait_until(lambda: node.sent and chain.has_transaction(node.sent[0].hash))

    proxy.on("", fail_after(3))
    await executor.submit(*(trade.body for trade in waiting))
    await wait_until(executor.get_alerts)
    assert await executor.get_alerts() == {"signer_down"}
    await executor.cancel(signed.id)
    net.rpc("evm_setAutomine", True)
    chain.mine()
    await executor.wait_for_state(signed.id, "success")
    assert (await executor.get_status())["open"]["queued"] >= len(waiting) - 3

    proxy.clear_rules()
    for trade in trades:
        await executor.wait_for_state(trade.id, "success")
        assert trade.count_fills() == 1
    assert sorted({sent.nonce for sent in node.all_sent}) == list(range(1 + len(trades)))
    assert not await executor.get_alerts()
    assert DUMMY["aws_secret_access_key"] not in executor.log and proxy.url not in executor.log
