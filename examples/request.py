"""Prints a body for `/execute`: a new match of two devnet traders. Run it in the devnet's directory."""

import json
import time
from pathlib import Path

from surefill.derive import ONE
from surefill.devnet import Devnet

net, nonce = Devnet.load(Path("devnet.json")), time.time_ns()
buyer, seller, *_ = net.traders
bid = net.sign_order(buyer, nonce=nonce, price=100 * ONE, amount=5 * ONE, is_bid=True)
ask = net.sign_order(seller, nonce=nonce, price=100 * ONE, amount=5 * ONE, is_bid=False)
print(json.dumps({"id": f"match-{nonce}", **net.request(bid, [ask], ONE)}))
