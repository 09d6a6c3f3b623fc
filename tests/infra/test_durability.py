"""Server defaults, URLs and library versions cause neither a lost commit nor an unclear error."""

import sqlite3

import pytest
from sqlalchemy import text

from surefill_executor.journal.tables import SCHEMA
from surefill_infra.db import Database, postgres_url
from surefill_infra.errors import SetupError
from surefill_infra.logs import extract_url_secrets
from tests.infra.test_stale_stores import build_insert, open_database, read_contents


@pytest.mark.stores("postgres")
async def test_a_write_is_flushed_even_if_the_server_defaults_to_asynchronous_commits(store_url, postgres):
    def write_row(connection):
        build_insert(default)(connection)
        return connection.scalar(text("SHOW synchronous_commit"))

    for default, expected in [("off", "on"), ("remote_apply", "remote_apply")]:
        postgres.run_sql(
            store_url, f"ALTER DATABASE {store_url.rpartition('/')[2]} SET synchronous_commit={default}"
        )
        async with open_database(store_url) as database:
            assert await database.write(write_row) == expected
    assert sorted(await read_contents(store_url)) == ["off", "remote_apply"]


@pytest.mark.parametrize(
    ("url", "dsn"),
    [
        ("host:5432/app?password=x&user=sa@proj.iam", "sa%40proj.iam:x@host:5432/app?"),
        ("sa@host:5432/app?password=a+b@c", "sa:a%2Bb%40c@host:5432/app?"),
        ("sa@proj.iam:x@[::1]:5432,b:5433/app", "sa%40proj.iam:x@[::1]:5432,b:5433/app?"),
        ("sa:x@host/app?user=other&application_name=a@b", "other:x@host/app?application_name=a%40b"),
        ("/app?host=/run/postgresql&user=sa@proj.iam", "sa%40proj.iam:@/app?host=%2Frun%2Fpostgresql"),
        ("sa:x@host?application_name=a@b", "sa:x@host?application_name=a%40b"),
        ("sa:12/3?#@4@host/app", "sa:12%2F3%3F%23%404@host/app?"),
    ],
)
def test_a_url_is_parsed_as_libpq_does_or_else_with_an_unescaped_password(url, dsn):
    assert postgres_url.parse_url(f"postgresql://{url}").arguments["dsn"] == f"postgresql://{dsn}"


def test_a_password_in_a_query_with_an_at_sign_counts_as_a_secret():
    assert "5ec2e7-x" in extract_url_secrets("postgresql://host:5432/app?password=5ec2e7-x&user=sa@proj.iam")


async def test_an_old_sqlite_is_rejected_with_the_required_version(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.34.1")
    with pytest.raises(SetupError, match=r"needs SQLite 3\.35 or later, and this Python has 3\.34\.1"):
        await Database.open(f"sqlite:///{tmp_path}/executor.db", SCHEMA)
    assert not list(tmp_path.iterdir())
