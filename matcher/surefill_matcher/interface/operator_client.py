"""A client of the operator routes. Each method returns `Refused` or `Unknown` instead of raising."""

from urllib.parse import quote

from surefill_executor.interface.wire import Release
from surefill_infra.http.client import JsonClient, Refused, Unknown
from surefill_matcher.interface import wire


class MatcherOperatorClient(JsonClient):
    async def fetch_reservations(self, cursor: int = 0) -> wire.Reservations | Refused | Unknown:
        return await self._send_request(
            "GET", "/v1/reservations", wire.Reservations, query={"cursor": cursor}
        )

    async def fetch_audit_fills(self, cursor: int = 0) -> wire.BookedFills | Refused | Unknown:
        return await self._send_request("GET", "/v1/audit/fills", wire.BookedFills, query={"cursor": cursor})

    async def fetch_audit_orders(self, cursor: int = 0) -> wire.Parties | Refused | Unknown:
        return await self._send_request("GET", "/v1/audit/orders", wire.Parties, query={"cursor": cursor})

    async def fetch_order(self, order_id: str) -> wire.Order | Refused | Unknown:
        return await self._send_request("GET", f"/v1/audit/orders/{quote(order_id, safe='')}", wire.Order)

    async def release_reservation(self, reservation_id: str, reference: str) -> Release | Refused | Unknown:
        path = f"/v1/reservations/{quote(reservation_id, safe='')}/release"
        return await self._send_request("POST", path, Release, Release(reference=reference))

    async def resume_market(self, symbol: str) -> wire.MarketResumed | Refused | Unknown:
        body = wire.ResumeMarket(symbol=symbol)
        return await self._send_request("POST", "/v1/markets/resume", wire.MarketResumed, body)

    async def recover_without_data_loss(self, *, force: bool = False) -> wire.Recovered | Refused | Unknown:
        body = wire.Recover(no_data_loss=True, force=force)
        return await self._send_request("POST", "/v1/recover", wire.Recovered, body)
