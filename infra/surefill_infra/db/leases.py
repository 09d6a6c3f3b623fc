"""One holder per name at a time, with a fencing token.

`now` is always `Database.now()`, and only determines when a lease may be taken over. Safety depends on
`check_fence()`, inside the transaction that it guards.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from sqlalchemy import BigInteger, Column, Connection, Double, MetaData, Table, Text, bindparam, select

from surefill_infra.db.sql import is_in_values

TERM_S = 5.0
RENEW_INTERVAL_S = 1.0
_MAX_REMAINING_S = 3 * TERM_S
"""A lease with more time remaining was acquired before the clock was set back, and counts as expired."""


@dataclass(frozen=True, slots=True)
class Fence:
    name: str
    token: int


class FencedError(Exception):
    """Another holder has acquired the lease, and the unit was rolled back."""


class Leases:
    def __init__(self, name: str, metadata: MetaData) -> None:
        self.table = Table(
            name,
            metadata,
            Column("name", Text, primary_key=True),
            Column("holder", Text, nullable=False),
            Column("token", BigInteger, nullable=False),
            Column("expires_at", Double, nullable=False),
        )
        columns = self.table.c
        self._token = select(columns.token).where(columns.name == bindparam("name"))
        self._unexpired = select(columns.name, columns.holder).where(
            columns.expires_at > bindparam("now"), columns.expires_at <= bindparam("latest")
        )

    def acquire_leases(
        self, connection: Connection, names: Iterable[str], holder: str, now: float
    ) -> dict[str, Fence]:
        """Acquire or renew each available lease in `names` for `holder`, and return their fences."""
        table, names, fences = self.table, list(names), {}
        rows = {
            row.name: row
            for row in connection.execute(select(table).where(is_in_values(table.c.name, names)))
        }
        for name in names:
            row = rows.get(name)
            if row and row.holder != holder and now < row.expires_at <= now + _MAX_REMAINING_S:
                continue
            token = row.token + (row.holder != holder) if row else 1
            statement = table.update().where(table.c.name == name) if row else table.insert()
            connection.execute(
                statement, {"name": name, "holder": holder, "token": token, "expires_at": now + TERM_S}
            )
            fences[name] = Fence(name, token)
        return fences

    def check_fence(self, connection: Connection, fence: Fence) -> None:
        if connection.scalar(self._token, {"name": fence.name}) != fence.token:
            raise FencedError(fence.name)

    def read_holders(self, connection: Connection, now: float) -> dict[str, str]:
        """Return the holder of each unexpired lease, by name."""
        rows = connection.execute(self._unexpired, {"now": now, "latest": now + _MAX_REMAINING_S})
        return {row.name: row.holder for row in rows}

    def release_leases(self, connection: Connection, holder: str | None = None) -> None:
        """Release the leases of `holder`. With None, release all, which needs exclusive use of the store."""
        statement = self.table.update().values(expires_at=0)
        connection.execute(statement.where(self.table.c.holder == holder) if holder else statement)
