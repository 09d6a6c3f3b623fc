"""Store faults and backups, for SQLite and PostgreSQL."""

import sqlite3
from contextlib import closing, contextmanager


class SqliteStore:
    def __init__(self, url):
        self._path = url.removeprefix("sqlite:///")

    @contextmanager
    def block_writes(self):
        with closing(sqlite3.connect(self._path, isolation_level=None)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield

    def back_up(self):
        backup = sqlite3.connect(":memory:", check_same_thread=False)
        with closing(sqlite3.connect(self._path)) as connection:
            connection.backup(backup)
        return backup

    def restore(self, backup):
        with closing(backup), closing(sqlite3.connect(self._path)) as connection:
            backup.backup(connection)


class PostgresStore:
    def __init__(self, url, server):
        self._url, self._server = url, server

    @contextmanager
    def block_writes(self):
        """Make the database read-only, as after a failover to a standby."""
        self._set_read_only(True)
        yield
        self._set_read_only(False)

    def back_up(self):
        return self._server.run("pg_dump", "--format=custom", self._url)

    def restore(self, backup):
        self._server.run("pg_restore", "--clean", "--single-transaction", "--dbname", self._url, input=backup)

    def _set_read_only(self, value):
        server_url, _, name = self._url.rpartition("/")
        for statement in (
            f"ALTER DATABASE {name} SET default_transaction_read_only = {value}",
            f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = '{name}'",
        ):
            self._server.run_sql(f"{server_url}/postgres", statement)
