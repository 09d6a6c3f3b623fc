from hypothesis import settings
from hypothesis import strategies as st

from surefill_contracts.batcher import Item
from surefill_contracts.derive.match import Action, FillDetail, Match, OrderData, TradeData
from surefill_infra.evm.signing import CURVE_ORDER
from surefill_infra.evm.values import to_hex

seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)

uints = st.integers(0, 2**256 - 1)
ints = st.integers(-(2**255), 2**255 - 1)
addresses = st.binary(min_size=20, max_size=20).map(to_hex)
hashes = st.binary(min_size=32, max_size=32)
blobs = st.binary(max_size=100)
secrets = st.integers(1, CURVE_ORDER - 1).map(lambda secret: secret.to_bytes(32))

terms = st.builds(
    TradeData,
    asset=addresses,
    sub_id=uints,
    limit_price=ints,
    desired_amount=ints,
    worst_fee=uints,
    recipient_id=uints,
    is_bid=st.booleans(),
)
actions = st.builds(
    Action,
    subaccount_id=uints,
    nonce=uints,
    module=addresses,
    data=blobs,
    expiry=uints,
    owner=addresses,
    signer=addresses,
)
fills = st.builds(FillDetail, filled_account=uints, amount_filled=uints, price=ints, fee=uints)
matches = st.builds(
    Match,
    actions=st.lists(actions, min_size=2, max_size=3),
    signatures=st.lists(blobs, max_size=3),
    order_data=st.builds(
        OrderData,
        taker_account=uints,
        taker_fee=uints,
        fill_details=st.lists(fills, min_size=1, max_size=3),
        manager_data=blobs,
    ),
)
items = st.lists(st.builds(Item, hashes, uints, blobs, addresses, uints), max_size=4)
