"""Reads `MARKETS_FILE`."""

import tomllib
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from surefill_infra.errors import SetupError
from surefill_infra.http import HttpError
from surefill_matcher.domain.markets import Market, MarketKey


class _MarketsFile(BaseModel, extra="forbid"):
    markets: Annotated[list[Market], Field(min_length=1)]


def load_markets(file: Path, modules: Sequence[str]) -> dict[str, Market]:
    """Return the markets by symbol, or raise `SetupError`. `module` defaults to the first of `modules`."""
    try:
        content = tomllib.loads(file.expanduser().read_text("utf-8-sig"), parse_float=Decimal)
        return _index_by_symbol(_MarketsFile.model_validate(content).markets, modules)
    except OSError as error:
        problem = f"cannot be read: {error.strerror}"
    except UnicodeDecodeError:
        problem = "is not UTF-8 text; save it as UTF-8"
    except tomllib.TOMLDecodeError as error:
        problem = f"is not TOML: {error}"
    except ValidationError as invalid:
        problem = str(HttpError.from_validation_error(invalid)).removeprefix("body: ")
    except ValueError as error:
        problem = str(error)
    raise SetupError(f"MARKETS_FILE: {file}: {problem}")


def _index_by_symbol(listed: Sequence[Market], modules: Sequence[str]) -> dict[str, Market]:
    symbols, by_key = set[str](), dict[MarketKey, Market]()
    for entry in listed:
        market = entry.model_copy(update={"module": entry.module or modules[0]})
        if market.module not in modules:
            raise ValueError(f"assigns {market.symbol} a module that TRADE_MODULE_ADDRESS does not list")
        if market.symbol.upper() in symbols:
            raise ValueError(f"lists {market.symbol} twice")
        if earlier := by_key.get(market.key):
            raise ValueError(f"assigns {earlier.symbol} and {market.symbol} the same asset and sub_id")
        symbols.add(market.symbol.upper())
        by_key[market.key] = market
    return {market.symbol: market for market in by_key.values()}
