"""Managed PostgreSQL: provider URLs, TLS, a connection pooler, and a primary that becomes a standby."""

import asyncio
import os
import subprocess

import pytest

from surefill_infra.db import StoreError
from surefill_infra.errors import SetupError
from tests.infra.test_stale_stores import build_insert, open_database, read_contents, read_names
from tests.matcher.running import RunningMatcher
from tests.operations.support import require_program
from tests.support.postgres import Postgres, find_binaries, get_unprivileged_user
from tests.support.servers import run_pgbouncer
from tests.support.trades import Trade
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("postgres")

PASSWORD = "[5ec2e7]x@#/?:"


@pytest.fixture
def tls_server(postgres):
    """A server that requires a password, and has a self-signed certificate for 127.0.0.1."""
    with Postgres.run_server(find_binaries()) as server:
        url, data = server.create_database(), server.directory / "data"
        server.run_sql(url, f"ALTER ROLE surefill PASSWORD '{PASSWORD}'")
        command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
        command += " -addext subjectAltName=IP:127.0.0.1 -keyout server.key -out server.crt"
        subprocess.run(
            [require_program("openssl"), *command.split()], cwd=data, check=True, **get_unprivileged_user()
        )
        os.chmod(data / "server.key", 0o600)
        server.run_sql(url, "ALTER SYSTEM SET ssl = on")
        (data / "pg_hba.conf").write_text("hostssl all all 127.0.0.1/32 scram-sha-256\n")
        server.restart()
        yield url.replace("surefill@", f"surefill:{PASSWORD}@"), data / "server.crt"


async def get_setup_error(url):
    with pytest.raises(SetupError) as error:
        await read_contents(url)
    assert "5ec2e7" not in str(error.value)
    return str(error.value)


async def test_provider_urls_connect_and_a_tls_failure_is_reported_as_such(store_url, tls_server):
    url, certificate = tls_server
    for query in (
        "sslmode=require&channel_binding=require&connect_timeout=10",
        f"ssl=true&sslrootcert={certificate}",
        "ssl=true&sslfactory=org.postgresql.ssl.NonValidatingFactory",
        "sslmode=require&pgbouncer=true&connection_limit=1&schema=public&application_name=a@b",
        f"sslmode=verify-full&sslrootcert={certificate}",
    ):
        assert await read_contents(f"{url.replace('postgresql:', 'postgres:')}?{query}") == []
    assert "TLS failed: self-signed certificate" in await get_setup_error(f"{url}?sslmode=verify-full")
    assert "TLS failed: self-signed certificate" in await get_setup_error(f"{url}?ssl=true")
    in_query = url.replace(f"surefill:{PASSWORD}@", "") + f"?password={PASSWORD}&user=surefill"
    assert await read_contents(f"{in_query}&application_name=sa@proj.iam") == []
    assert "TLS failed: sslrootcert names no file" in await get_setup_error(f"{url}?sslrootcert=absent")
    assert "no encryption" in await get_setup_error(f"{url}?ssl=false")
    assert "TLS failed: the server does not offer it" in await get_setup_error(f"{store_url}?sslmode=require")
    assert "password authentication failed" in await get_setup_error(
        url.replace("]x", "]y") + "?sslmode=require"
    )
    assert "cannot be parsed" in await get_setup_error("postgresql://u:[5ec2e7]/db")


async def test_each_schema_holds_a_separate_store_for_an_unprivileged_role(store_url, postgres):
    name = store_url.rpartition("/")[2]
    postgres.run_sql(store_url, f"CREATE ROLE {name} LOGIN; GRANT CREATE ON DATABASE {name} TO {name}")
    with run_pgbouncer(store_url.replace("surefill@", f"{name}@")) as pooler_url:
        async with open_database(f"{pooler_url}?schema=My venue") as database:
            await database.write(build_insert("mine"))
        assert await read_contents(f"{pooler_url}?schema=other") == []
    assert postgres.run_sql(store_url, 'SELECT target FROM "My venue".deliveries') == "mine"
    location = postgres.run_sql(store_url, "SELECT location FROM other.executor_watermark")
    assert location.count("/") == 3, "the system, the timeline, the database and the table"


async def test_both_services_settle_through_pgbouncer_in_transaction_mode(cluster, net, store_url):
    with run_pgbouncer(store_url) as pooler_url:
        cluster.create_store = lambda: pooler_url
        exchange = await RunningMatcher.open(cluster)
        trades = [Trade.create_signed(net) for _ in range(12)]
        replies = await asyncio.gather(*(exchange.executor.execute(trade.body) for trade in trades))
        assert [reply["state"] for reply in replies] == ["success"] * len(trades)
        await exchange.place_order(0, "sell", 100, 1)
        await exchange.place_order(1, "buy", 100, 1)
        await wait_until(exchange.get_trades)
        assert "the store failed" not in exchange.executor.log + exchange.matcher.log


async def test_a_connection_that_has_become_read_only_is_replaced(store_url, postgres):
    name = store_url.rpartition("/")[2]
    async with open_database(store_url) as database:
        postgres.run_sql(store_url, f"ALTER DATABASE {name} SET default_transaction_read_only = on")
        postgres.restart()
        await asyncio.gather(*(database.read(read_names) for _ in range(5)))
        with pytest.raises(StoreError, match="read-only"):
            await database.write(build_insert("refused"))
        await asyncio.gather(*(database.read(read_names) for _ in range(5)))
        # Only new sessions see this.
        postgres.run_sql(store_url.replace(name, "postgres"), f"ALTER DATABASE {name} RESET ALL")
        await database.write(build_insert("written"))
        assert await database.read(read_names) == ["written"]
