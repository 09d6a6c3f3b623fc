"""The symbol of each chain's native currency."""

_CHAIN_IDS = {
    "ETH": (
        *(1, 11155111, 560048, 1337, 31337),
        *(10, 11155420, 8453, 84532, 130, 1301, 957, 901, 42161, 42170, 421614, 59144, 534352, 324),
    ),
    "POL": (137, 80002),
    "BNB": (56, 97),
    "AVAX": (43114, 43113),
    "xDAI": (100,),
}


def get_currency_symbol(chain_id: int) -> str:
    """Return the symbol, or a generic word for an unknown chain, since nodes do not report it."""
    return next((symbol for symbol, chain_ids in _CHAIN_IDS.items() if chain_id in chain_ids), "coins")
