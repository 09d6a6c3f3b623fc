"""Decodes signed transactions independently of the product."""

from dataclasses import dataclass, field

import rlp

from surefill_infra.evm.signing import recover_signer
from surefill_infra.evm.values import from_hex, keccak, to_hex


@dataclass(frozen=True)
class DecodedTransaction:
    hash: str
    sender: str
    nonce: int
    max_fee: int
    tip: int
    gas: int
    legacy: bool
    to: str
    data: bytes = field(repr=False)
    raw: str = field(repr=False)
    access_list: tuple = ()

    @classmethod
    def parse(cls, text):
        raw = from_hex(text)
        is_typed, legacy, access_list = raw[0] < 0xC0, raw[0] >= 0xC0 or raw[0] == 1, ()
        *fields, v, r, s = rlp.decode(raw[1:] if is_typed else raw)
        if not is_typed:
            nonce, max_fee, gas, to, _, data = fields
            tip = max_fee
            chain_id, parity = divmod(int.from_bytes(v) - 35, 2)
            digest = keccak(rlp.encode([*fields, chain_id, 0, 0]))
        else:
            # Type 1 has one gas price in place of the two fee fields.
            _, nonce, tip, max_fee, gas, to, _, data, entries, *_ = (
                [*fields[:3], *fields[2:]] if legacy else fields
            )
            access_list = tuple(to_hex(address) for address, _ in entries)
            parity, digest = int.from_bytes(v), keccak(raw[:1] + rlp.encode(fields))
        sender = recover_signer(digest, r.rjust(32, b"\0") + s.rjust(32, b"\0") + bytes([27 + parity]))
        numbers = map(int.from_bytes, (nonce, max_fee, tip, gas))
        return cls(to_hex(keccak(raw)), sender, *numbers, legacy, to_hex(to), data, text, access_list)

    @property
    def is_no_op(self):
        """Whether it is a self-transfer, which includes cancellations."""
        return self.to == self.sender

    def can_replace(self, pooled):
        """Apply geth's replacement rule: both fee fields exceed those of `pooled` by at least 10%."""
        pairs = ((self.max_fee, pooled.max_fee), (self.tip, pooled.tip))
        return all(new > old and new * 10 >= old * 11 for new, old in pairs)
