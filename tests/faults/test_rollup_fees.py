"""The OP Stack's operator fee, in a call's required funds and in its recorded cost."""

from surefill_executor.chain.data_costs import DataCosts
from surefill_infra.evm import replies
from surefill_infra.evm.profile import Profile
from surefill_infra.evm.values import ZERO_HASH, keccak, to_hex
from tests.support.node_proxy import RpcErrorReply

GET_OPERATOR_FEE = to_hex(keccak(b"getOperatorFee(uint256)")[:4])
SENDER = "0x" + "11" * 20


async def test_the_operator_fee_is_read_from_the_oracle_and_is_zero_before_isthmus(node, nodes):
    async def emulate_oracle(call, forward):
        data = call.params[0]["data"]
        if not data.startswith(GET_OPERATOR_FEE):
            return f"0x{1024:064x}"
        if not is_isthmus:
            raise RpcErrorReply("execution reverted", 3)
        return f"0x{5_000 + 300 * int(data[10:], 16):064x}"

    node.on("eth_call", emulate_oracle)
    fees_wei = {}
    for is_isthmus in (False, True):
        price = await DataCosts(nodes, Profile(stack="op", data_gas_per_byte=0)).get_price(SENDER)
        _, fees_wei[is_isthmus] = price.compute_cost(bytes(50), 200_000)
    assert fees_wei == {False: 300, True: 300 + (5_000 + 300 * 200_000) * 3 // 2}


def test_a_receipts_fee_includes_the_operator_fee_by_the_formula_of_its_fork():
    isthmus = {"transactionHash": ZERO_HASH, "blockNumber": "0x1", "status": "0x1", "gasUsed": hex(100_000)}
    isthmus |= {"effectiveGasPrice": "0x2", "operatorFeeScalar": hex(30), "operatorFeeConstant": hex(7)}
    jovian = isthmus | {"daFootprintGasScalar": hex(400)}
    assert replies.parse_receipt(isthmus).fee_wei == 200_000 + 3 + 7
    assert replies.parse_receipt(jovian).fee_wei == 200_000 + 300_000_000 + 7
