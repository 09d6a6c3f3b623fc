"""An invalid setting fails startup, and the error never contains a secret."""

import os
from pathlib import Path

import pytest

from surefill.operations.settings import OperatorSettings
from surefill_executor.settings import ExecutorSettings
from surefill_infra.errors import SetupError
from surefill_matcher.settings import MatcherSettings

ADDRESS = "0x" + "11" * 20
VALID = {
    "RPC_URL": "http://127.0.0.1:1",
    "CHAIN_ID": "1",
    "MATCHING_ADDRESS": ADDRESS,
    "TRADE_MODULE_ADDRESS": ADDRESS,
}
SECRETS = (
    "0x" + "5ec2e7" * 10 + "abcd",
    "postgresql://u:[5ec2e7]x@127.0.0.1/db",
    "http://[5ec2e7]/",
    "t-5ec2e7",
)


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(VALID))


@pytest.mark.parametrize(
    "line",
    [
        "DRY_RUN true",
        "DRY_RUN: true",
        "DRY_RUN",
        'API_TOKEN="5ec2e7',
        'API_TOKEN="5ec2e7\nDRY_RUN=true\nOTHER=x"',
        "API_TOKEN:5ec2e7==",
        "5ec2e7",
    ],
)
def test_an_unparsable_dot_env_line_is_reported_by_its_number(tmp_path, line):
    (tmp_path / ".env").write_text(f"# A comment\r\nPORT=1\r\nCHAIN_ID\n\n{line}\nLOG_LEVEL=info\n")
    with pytest.raises(SetupError, match=r"^\.env, line 5: ") as error:
        ExecutorSettings.load()
    assert "5ec2e7" not in str(error.value)


@pytest.mark.parametrize("settings_class", [ExecutorSettings, MatcherSettings, OperatorSettings])
def test_a_secret_in_any_setting_is_never_quoted(settings_class):
    for name in settings_class.model_fields:
        for secret in SECRETS:
            os.environ.clear()
            os.environ.update(VALID | {name.upper(): secret})
            try:
                settings = settings_class.load()
            except SetupError as error:
                assert "5ec2e7" not in str(error), name
            else:
                assert not name.endswith(("_file", "_files"))
                assert all(settings.list_secrets())


def test_ineffective_token_settings_are_rejected():
    for overrides, expected_text in (
        ({"READ_TOKEN": "r"}, "READ_TOKEN: needs API_TOKEN"),
        ({"READ_TOKEN": "r", "API_TOKEN": "r"}, "READ_TOKEN: must differ"),
        ({"READ_TOKEN": "r", "API_TOKEN": "a", "OPERATOR_TOKENS": "ada:r"}, "READ_TOKEN: must differ"),
        ({"ALLOWED_HOSTS": "executor.example"}, "API_TOKEN: must be set"),
    ):
        os.environ.clear()
        os.environ.update(VALID | overrides)
        with pytest.raises(SetupError, match=expected_text):
            ExecutorSettings.load()


@pytest.mark.parametrize("settings_class", [ExecutorSettings, MatcherSettings, OperatorSettings])
def test_the_docs_name_every_setting(settings_class):
    docs = "".join(page.read_text() for page in (Path(__file__).parents[2] / "docs").glob("*.md"))
    assert [name for name in map(str.upper, settings_class.model_fields) if f"`{name}`" not in docs] == []
