"""Parses a pasted transaction hash: in any case, quoted, labelled, or in an explorer's link."""

import re

_PASTED = re.compile(
    r"""\W*?
    (?: (?: https?:// | [a-z0-9-]+\.[a-z] ) \S*? [/?&] (?:txs?|transactions?) [/=]  # a link
      | (?:tx|txn|transaction)? [ _-]? (?:hash)? ["']? \s* [:=] \W*?               # a label
    )?
    (?P<prefix>0x)? (?P<digits>[0-9a-f]+)
    (?P<gap> (?:\.{2,}|\u2026) [0-9a-f]* )?
    (?: [/?\#] \S* | \W* )""",
    re.IGNORECASE | re.VERBOSE,
)


def parse_pasted_hash(text: str) -> str | None:
    """Return the hash in lower case with 0x, or None. Text that only contains one, such as an id, is None."""
    match = _PASTED.fullmatch(text)
    if match and len(match["digits"]) == 64:
        return f"0x{match['digits'].lower()}"
    return None


def describe_malformed_hash(text: str) -> str | None:
    """Describe `text` if it is a malformed hash, as a phrase that can follow "it is"."""
    if not (match := _PASTED.fullmatch(text)) or (digit_count := len(match["digits"])) == 64:
        return None
    if not (match["prefix"] or match["gap"] or digit_count >= 50):
        return None
    if match["gap"]:
        return "a hash that was cut short; a whole one has 64 hex digits"
    if digit_count == 40:
        return "an address, or a hash that was cut short; a hash has 64 hex digits"
    if digit_count < 64:
        return f"a hash that was cut short; it has {digit_count} of 64 hex digits"
    return f"too long for a hash; it has {digit_count} hex digits, not 64"
